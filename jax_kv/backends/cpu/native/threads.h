// Sharing tasks among the threads of a pool that others use too.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <new>
#include <thread>

namespace jax_kv {

struct Pool {
  int64_t threads;
  std::function<void(std::function<void()>)> schedule;
};

// Calls `task(worker, index)` for each index below `count`, on up to `workers` threads. Each takes
// `grain` consecutive tasks at a time.
//
// The caller is worker 0. It waits only for tasks that have begun, so a busy pool cannot deadlock it.
// A helper that starts after the return finds no task left, and touches nothing but `progress`.
template <class Task>
void in_parallel(const Pool& pool, int64_t workers, int64_t count, int64_t grain, const Task& task) {
  struct Progress {
    std::atomic<int64_t> begun{0}, done{0};
  };
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, count, grain, task = &task](int64_t worker) {
    for (int64_t first = 0; (first = progress->begun.fetch_add(grain)) < count;) {
      const int64_t stop = std::min(first + grain, count);
      for (int64_t index = first; index < stop; ++index) (*task)(worker, index);
      progress->done += stop - first;
    }
  };
  const auto finish = [&] {
    work(0);
    while (progress->done < count) std::this_thread::yield();
  };
  try {
    for (int64_t worker = 1; worker < workers; ++worker) pool.schedule([work, worker] { work(worker); });
  } catch (const std::bad_alloc&) {
    finish();  // The helpers that were scheduled must find no task left.
    throw;
  }
  finish();
}

}  // namespace jax_kv
