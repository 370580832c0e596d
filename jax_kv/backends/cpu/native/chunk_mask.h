// `ChunkMask` in visibility.py, for the queries of one split. Keys count from the split's first.
#pragma once

#include <algorithm>
#include <cstdint>

#include "problem.h"

namespace jax_kv::JAX_KV_ISA {

class ChunkMask {
 public:
  static constexpr int kMarks = 32;

  explicit ChunkMask(const Split& split) : tile_(split.tile), problem_(*split.tile.problem) {
    if (!problem_.depths) return;
    const int64_t token = tile_.token(0);
    first_ = int64_t{problem_.ranges[token].position} - problem_.depths[token] - split.first_key;
  }

  // Whether any of the keys before `stop` is one of the chunk's own.
  bool applies_before(int64_t stop) const { return stop > first_; }

  // Where a key stands, for ALiBi.
  int32_t position(int64_t key) const {
    const int64_t own = key - first_;
    return static_cast<int32_t>(
        own < 0 || own >= problem_.tokens ? key : first_ + problem_.depths[tile_.first_token + own]);
  }

  // Bit n is clear if the tile's nth query must not see the key at `key + n`.
  int32_t marks(int64_t nth, int64_t key) const {
    const int64_t count = ceil_div(problem_.tokens, kMarks);
    const auto word = [&](int64_t index) -> uint64_t {
      return index < 0 || index >= count ? UINT32_MAX : problem_.words[tile_.token(nth) * count + index];
    };
    const int64_t bit = (key - first_) & (kMarks - 1);
    const int64_t index = (key - first_ - bit) / kMarks;
    return static_cast<int32_t>((word(index) | word(index + 1) << kMarks) >> bit);
  }

 private:
  const Tile& tile_;
  const Problem& problem_;
  int64_t first_ = INT64_MAX;  // The chunk's first key. Without a mask, no key reaches it.
};

}  // namespace jax_kv::JAX_KV_ISA
