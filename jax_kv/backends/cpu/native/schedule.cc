#include "schedule.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <memory>
#include <tuple>
#include <vector>

#include "problem.h"
#include "threads.h"

namespace jax_kv {
namespace {

constexpr int64_t kSplitsAThread = 4;  // For one row, so that threads that start late still finish together.
constexpr int64_t kFewQueries = 16;    // Up to this many, a tile is bound by memory.
constexpr int64_t kMemoryPageBytes = 4096;
constexpr int64_t kInterleavedKeys = 512;  // The length of a split when heads are interleaved.

struct alignas(kLineBytes) CacheLine {
  float floats[kLineFloats];
};

struct Task {
  Split split;
  int64_t tile, nth, splits;  // The split is the nth of the tile's `splits`.
  int64_t partials;           // Where the tile's partial results begin, if there are several.
};

struct Plan {
  std::vector<Task> tasks;
  int64_t tiles = 0, partial_floats = 0;
  int64_t work = 0;  // Multiplications, roughly.
};

// The keys that any of the tile's queries sees: never more than a row can hold.
Split visible(const Tile& tile) {
  int64_t low = INT32_MAX;
  int64_t high = 0;
  for (int64_t token = tile.token(0); token <= tile.token(tile.queries - 1); ++token) {
    const QueryRange& range = tile.problem->ranges[token];
    if (range.low >= range.high) continue;
    low = std::min<int64_t>(low, range.low);
    high = std::max<int64_t>(high, range.high);
  }
  const Store& store = tile.problem->store;
  low = std::clamp<int64_t>(std::max(low, high - store.slots * store.pages_a_row), 0, high);
  return {tile, low, high - low};
}

// With small pages, and in flash-attn's layout, neighbouring heads share pages of memory. Decode then takes
// a short split of each head in turn, while those pages are still in the TLB and prefetched.
bool interleaves_heads(const Problem& problem, int64_t tokens) {
  return problem.kv_heads > 1 && tokens * problem.group() <= kFewQueries &&
         problem.store.head_stride * problem.store.entry_bytes <= kMemoryPageBytes;
}

// A tile's splits depend on its own keys alone, so the bits of a row do not depend on the other rows.
void add_splits(Plan& plan, const Tile& tile, const Tiles& tiles, int64_t most, bool interleaved) {
  const Split whole = visible(tile);
  // More queries need longer splits, to keep the partial results small beside the keys.
  const int64_t fewest_keys = tiles.split_keys * ceil_div(tile.queries, kFewQueries);
  if (interleaved) most = std::max(most, whole.keys / kInterleavedKeys);
  const int64_t count = std::clamp<int64_t>(whole.keys / fewest_keys, 1, most);
  const auto boundary = [&](int64_t nth) {
    return std::min(round_up(whole.keys * nth / count, 16), whole.keys);
  };
  for (int64_t nth = 0; nth < count; ++nth) {
    const Split split{tile, whole.first_key + boundary(nth), boundary(nth + 1) - boundary(nth)};
    plan.tasks.push_back({split, plan.tiles, nth, count, plan.partial_floats});
  }
  ++plan.tiles;
  if (count > 1) plan.partial_floats += count * Partial::floats(tile);
  plan.work += (whole.keys + 16) * round_up(tile.queries, 4) * tile.problem->dim;
}

// A head's tiles stay together, which keeps its keys in the processor's cache. Later tiles see more keys,
// so they go first.
void add_tiles(Plan& plan, const Problem& problem, const Kernel& kernel, const Tiles& tiles,
               int64_t threads) {
  for (int64_t row = 0; row < problem.batch; ++row) {
    const Run run = problem.run(row);
    if (run.count == 0) continue;
    const int64_t queries = run.count * problem.group();
    const int64_t tiles_a_head = ceil_div(queries, kernel.tile_queries);
    const int64_t most_splits =
        threads > 1 ? ceil_div(kSplitsAThread * threads, tiles_a_head * problem.kv_heads) : 1;
    const bool interleaved = interleaves_heads(problem, run.count);
    const auto earlier_rows = static_cast<int64_t>(plan.tasks.size());
    for (int64_t kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
      for (int64_t nth = tiles_a_head - 1; nth >= 0; --nth) {
        const int64_t first = nth * kernel.tile_queries;
        add_splits(plan,
                   {&problem, row, run.first, kv_head, first, std::min(kernel.tile_queries, queries - first)},
                   tiles, most_splits, interleaved);
      }
    }
    if (interleaved) {
      std::sort(plan.tasks.begin() + earlier_rows, plan.tasks.end(), [](const Task& a, const Task& b) {
        return std::tie(a.nth, a.tile) < std::tie(b.nth, b.tile);
      });
    }
  }
}

// Writes the tile's results from the partial results of its splits, which are always added in one order.
void merge(const Tile& tile, float* partials, int64_t count) {
  const Problem& problem = *tile.problem;
  const auto partial = [&](int64_t split) { return Partial(tile, partials + split * Partial::floats(tile)); };
  for (int64_t nth = 0; nth < tile.queries; ++nth) {
    float row_max = kFloor;
    for (int64_t split = 0; split < count; ++split) row_max = std::max(row_max, partial(split).row_max(nth));
    float* out = problem.out + tile.index(nth) * problem.value_dim;
    std::fill_n(out, problem.value_dim, 0.F);
    float row_sum = 0;
    for (int64_t split = 0; split < count; ++split) {
      const float weight = std::exp2(partial(split).row_max(nth) - row_max);
      const float* acc = partial(split).acc(nth);
      for (int64_t d = 0; d < problem.value_dim; ++d) out[d] += weight * acc[d];
      row_sum += weight * partial(split).row_sum(nth);
    }
    const float divisor = row_sum == 0 ? 1 : row_sum;
    for (int64_t d = 0; d < problem.value_dim; ++d) out[d] /= divisor;
    problem.lse[tile.index(nth)] = row_max / kLog2E + std::log(row_sum);
  }
}

}  // namespace

void attend(const std::vector<Problem>& problems, const Kernel& kernel, const Tiles& tiles,
            const Pool& pool) {
  Plan plan;
  for (const Problem& problem : problems) add_tiles(plan, problem, kernel, tiles, pool.threads);
  const auto count = static_cast<int64_t>(plan.tasks.size());
  if (count == 0) return;
  const int64_t workers =
      std::max<int64_t>(1, std::min({pool.threads, count, plan.work / tiles.thread_work}));

  // On the heap, because XLA's threads have small stacks. A worker has scratch, and one partial result.
  const Problem& shapes = problems.front();
  const int64_t scratch_floats =
      round_up(kernel.scratch_floats(std::max(shapes.dim, shapes.value_dim)), kLineFloats);
  const int64_t worker_floats = scratch_floats + Partial::floats({&shapes, 0, 0, 0, 0, kernel.tile_queries});
  const std::unique_ptr<CacheLine[]> memory(
      new CacheLine[(workers * worker_floats + plan.partial_floats) / kLineFloats]);
  auto* const floats = reinterpret_cast<float*>(memory.get());
  std::vector<std::atomic<int64_t>> finished(plan.tiles);

  // Interleaved heads stay on one thread, if there are enough tasks to go round.
  const int64_t grain = interleaves_heads(shapes, shapes.tokens)
                            ? std::clamp<int64_t>(count / (kSplitsAThread * workers), 1, shapes.kv_heads)
                            : 1;
  in_parallel(pool, workers, count, grain, [&](int64_t worker, int64_t index) {
    const Task& task = plan.tasks[index];
    const Tile& tile = task.split.tile;
    float* scratch = floats + worker * worker_floats;
    float* partials =
        task.splits == 1 ? scratch + scratch_floats : floats + workers * worker_floats + task.partials;
    kernel.attend(task.split, tiles, scratch, Partial(tile, partials + task.nth * Partial::floats(tile)));
    if (++finished[task.tile] == task.splits) merge(tile, partials, task.splits);
  });
}

}  // namespace jax_kv
