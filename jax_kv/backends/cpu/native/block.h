// Finding a run of keys in the cache. Pages, rings and layouts end here: the kernels see only addresses.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "problem.h"

namespace jax_kv::JAX_KV_ISA {

constexpr int kMostBlockKeys = 64;

struct Entries {
  std::array<const std::byte*, kMostBlockKeys> data;
  std::array<float, kMostBlockKeys> scales;  // Set if quantised.
};

// Consecutive keys of a split, and their values. The places past `count` repeat the last key, so a kernel
// may work in whole vectors and still never reads an unused slot, which may hold NaN.
struct Block {
  int32_t first, count;
  Entries keys, values;

  // Whatever the positions and the table hold, every address is inside the store.
  void locate(const Split& split, int64_t first_key, int size) {
    const Store& store = split.tile.problem->store;
    first = static_cast<int32_t>(first_key);
    count = static_cast<int32_t>(std::min<int64_t>(size, split.keys - first_key));
    int64_t nth_page = (split.first_key + first) / store.slots;
    int64_t slot = (split.first_key + first) % store.slots;
    for (int64_t done = 0; done < count; ++nth_page, slot = 0) {
      const int64_t run = std::min(count - done, store.slots - slot);
      const int64_t entry = page(split.tile, nth_page) * store.page_stride +
                            split.tile.kv_head * store.head_stride + slot * store.slot_stride;
      point(keys, store, store.keys, store.key_scales, entry, done, run);
      point(values, store, store.values, store.value_scales, entry, done, run);
      done += run;
    }
    for (Entries* entries : {&keys, &values}) {
      std::fill(entries->data.begin() + count, entries->data.begin() + size, entries->data[count - 1]);
      std::fill(entries->scales.begin() + count, entries->scales.begin() + size, 0.F);
    }
  }

 private:
  // Without a table every page of a row is the same one, which makes a ring.
  static int64_t page(const Tile& tile, int64_t nth) {
    const Store& store = tile.problem->store;
    if (!store.table) return tile.row;
    const int32_t listed = store.table[tile.row * store.pages_a_row + std::min(nth, store.pages_a_row - 1)];
    return std::clamp<int64_t>(listed, 0, store.pages - 1);
  }

  static void point(Entries& entries, const Store& store, const std::byte* data, const float* scales,
                    int64_t entry, int64_t place, int64_t run) {
    const int64_t step = store.slot_stride * store.entry_bytes;
    data += entry * store.entry_bytes;
    for (int64_t i = 0; i < run; ++i) entries.data[place + i] = data + i * step;
    // The run's first and last line, so that their addresses are translated before the rest is prefetched.
    __builtin_prefetch(entries.data[place]);
    __builtin_prefetch(entries.data[place + run - 1]);
    if (!scales) return;
    if (store.scales_an_entry == 1) {
      std::copy_n(scales + entry, run, &entries.scales[place]);
    } else {
      for (int64_t i = 0; i < run; ++i)
        entries.scales[place + i] = scales[(entry + i) * store.scales_an_entry];
    }
  }
};

// Calls `step(block, next)` for each `size` keys of the split. `next` is for prefetching. The last block
// is its own `next`.
template <class Step>
void for_each_block(const Split& split, int size, Step step) {
  std::array<Block, 2> blocks;
  if (split.keys > 0) blocks[0].locate(split, 0, size);
  for (int64_t first = 0, turn = 0; first < split.keys; first += size, turn ^= 1) {
    const bool last = first + size >= split.keys;
    if (!last) blocks[turn ^ 1].locate(split, first + size, size);
    step(blocks[turn], blocks[last ? turn : turn ^ 1]);
  }
}

// Prefetches a block's entries a little at a time, in the order of their addresses. The loops that read them
// go across several entries at once, and in that order the processor's own prefetcher does not help.
class Prefetcher {
 public:
  Prefetcher(const Entries& entries, int64_t entry_bytes)
      : entry_(entries.data.data()), entry_bytes_(entry_bytes) {}

  // The calls must not add up to more than a block.
  template <int64_t Bytes>
  void advance() {
    for (int64_t line = 0; line < Bytes; line += kLineBytes) __builtin_prefetch(*entry_ + offset_ + line);
    for (offset_ += Bytes; offset_ >= entry_bytes_; offset_ -= entry_bytes_) ++entry_;
  }

 private:
  const std::byte* const* entry_;
  int64_t entry_bytes_, offset_ = 0;
};

}  // namespace jax_kv::JAX_KV_ISA
