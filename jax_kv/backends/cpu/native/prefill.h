// Attention for many queries, where arithmetic is the cost. Each query has a lane, so both products are
// matrix multiplications held in registers, and the softmax never sums across lanes.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "block.h"
#include "chunk_mask.h"
#include "formats.h"
#include "problem.h"
#include "scoring.h"
#include "simd.h"

namespace jax_kv::JAX_KV_ISA {

// This many vectors of queries, times this many keys or features, fill three quarters of the registers.
constexpr int kPrefillVectors = 3;
constexpr int kPrefillStrip = kRegisters / 4;

using FloatEntries = std::array<const float*, kMostBlockKeys>;

// Points `floats` at the entries as float32. Other formats are decoded into `scratch`, key offset included.
template <class Stored>
void as_floats(const Entries& entries, int count, int64_t dim, const float* offset, float* scratch,
               FloatEntries& floats) {
  if constexpr (std::is_same_v<Stored, Float32>) {
    for (int key = 0; key < kMostBlockKeys; ++key)
      floats[key] = reinterpret_cast<const float*>(entries.data[key]);
    return;
  }
  const int64_t whole = dim / kLanes * kLanes;
  for (int key = 0; key < count; ++key, scratch += round_up(dim, kLanes)) {
    const float scale = Stored::kQuantised ? entries.scales[key] * Stored::kUnit : 1;
    const std::byte* entry = entries.data[key];
    for (int64_t d = 0; d < whole; d += kLanes)
      store(scratch + d, Stored::widen(entry + d * Stored::kBytes) * scale);
    if (whole < dim) {  // A vector's worth might reach past the end of the array.
      std::array<std::byte, sizeof(Floats)> rest{};
      std::memcpy(rest.data(), entry + whole * Stored::kBytes, (dim - whole) * Stored::kBytes);
      store(scratch + whole, Stored::widen(rest.data()) * scale);
    }
    if (offset && scale < 0) {  // Offsets are padded to whole vectors.
      for (int64_t d = 0; d < dim; d += kLanes)
        store(scratch + d, load<Floats>(scratch + d) + load<Floats>(offset + d));
    }
    floats[key] = scratch;
  }
  std::fill(floats.begin() + count, floats.end(), floats[count - 1]);
}

// The online softmax of up to `Vectors * kLanes` queries.
template <int Vectors>
class Prefill {
  using Column = std::array<Floats, Vectors>;  // One number for each query.

 public:
  static constexpr int kBlockKeys = kMostBlockKeys;

  static int64_t scratch_floats(int64_t dim) {
    return (2 * dim + kBlockKeys) * Vectors * kLanes + kBlockKeys * round_up(dim, kLanes);
  }

  Prefill(const Split& split, float* scratch, const Partial& partial)
      : scoring_(*split.tile.problem),
        chunk_mask_(split),
        store_(split.tile.problem->store),
        key_offset_(split.tile.key_offset()),
        value_offset_(split.tile.value_offset()),
        partial_(partial),
        count_(split.tile.queries),
        dim_(split.tile.problem->dim),
        value_dim_(split.tile.problem->value_dim),
        features_(reinterpret_cast<Column*>(scratch)),
        acc_(features_ + dim_),
        scores_(acc_ + value_dim_),
        widened_(reinterpret_cast<float*>(scores_ + kBlockKeys)) {
    for (int lane = 0; lane < Vectors * kLanes; ++lane) {
      const Query query = split.query(std::min<int64_t>(lane, count_ - 1));
      queries_[lane / kLanes].set(lane % kLanes, query);
      scoring_.add_query(query);
      for (int64_t d = 0; d < dim_; ++d)
        scratch[d * Vectors * kLanes + lane] = query.features[d] * scoring_.scale();
    }
    std::fill_n(acc_, value_dim_, Column{});
    row_max_.fill(splat(kFloor));
  }

  void step(const Block& block, const Block& next) {
    read(block.keys, block.count, dim_, key_offset_);
    for (int key = 0; key < block.count; key += kPrefillStrip) multiply_keys(block, next, key);
    if (!scoring_.changes_nothing(block.first, block.first + block.count)) score(block);
    if (chunk_mask_.applies_before(block.first + block.count)) mask(block);
    weigh(block.count);
    read(block.values, block.count, value_dim_, value_offset_);
    in_strips<kPrefillStrip>(value_dim_,
                             [&](auto width, int64_t first) { add_values<width>(block.count, first); });
  }

  void finish() const {
    const auto* acc = reinterpret_cast<const float*>(acc_);
    for (int64_t lane = 0; lane < count_; ++lane) {
      partial_.row_max(lane) = row_max_[lane / kLanes][lane % kLanes];
      partial_.row_sum(lane) = row_sum_[lane / kLanes][lane % kLanes];
      float* out = partial_.acc(lane);
      for (int64_t d = 0; d < value_dim_; ++d) out[d] = acc[d * Vectors * kLanes + lane];
    }
  }

 private:
  void read(const Entries& entries, int count, int64_t dim, const float* offset) {
    with_format(store_.format, [&](auto stored) {
      as_floats<decltype(stored)>(entries, count, dim, offset, widened_, entries_);
    });
  }

  // Calls `use(i, v, sum)` with the sum of columns[k][v] * number(i, k) over each k below `depth`. With 16
  // registers it needs every one, so it is not inlined. Unrolling keeps GCC from putting the sums in memory.
  template <int Strip, class Number, class Use>
  [[gnu::noinline]] static void multiply(const Column* columns, int64_t depth, Number number, Use use) {
    Floats sums[Strip][Vectors] = {};
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 24
      for (int i = 0; i < Strip * Vectors; ++i) {
        sums[i / Vectors][i % Vectors] += columns[k][i % Vectors] * number(i / Vectors, k);
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < Strip * Vectors; ++i) use(i / Vectors, i % Vectors, sums[i / Vectors][i % Vectors]);
  }

  void multiply_keys(const Block& block, const Block& next, int first) {
    for (int key = first; key < first + kPrefillStrip; ++key) {
      for (int64_t byte = 0; byte < store_.entry_bytes; byte += kLineBytes) {
        __builtin_prefetch(block.values.data[key] + byte);
        __builtin_prefetch(next.keys.data[key] + byte);
      }
    }
    multiply<kPrefillStrip>(
        features_, dim_, [keys = &entries_[first]](int key, int64_t feature) { return keys[key][feature]; },
        [scores = scores_ + first](int key, int v, Floats sum) { scores[key][v] = sum; });
  }

  void score(const Block& block) {
    for (int key = 0; key < block.count; ++key) {
      const Ints keys = splat(block.first + key);
      const Ints positions = splat(chunk_mask_.position(block.first + key));
      for (int v = 0; v < Vectors; ++v)
        scores_[key][v] = scoring_.logits(scores_[key][v], queries_[v], keys, positions);
    }
  }

  void mask(const Block& block) {
    std::array<Ints, Vectors> marks{};
    for (int key = 0; key < block.count; ++key) {
      if (key % ChunkMask::kMarks == 0) {
        for (int lane = 0; lane < Vectors * kLanes; ++lane) {
          marks[lane / kLanes][lane % kLanes] =
              chunk_mask_.marks(std::min<int64_t>(lane, count_ - 1), block.first + key);
        }
      }
      for (int v = 0; v < Vectors; ++v)
        scores_[key][v] = Scoring::marked(scores_[key][v], marks[v] >> key % ChunkMask::kMarks);
    }
  }

  // Turns logits into the weights of the values.
  void weigh(int count) {
    Column* const scores = scores_;
    Column top = row_max_;
    for (int key = 0; key < count; ++key) {
      for (int v = 0; v < Vectors; ++v) top[v] = max(scores[key][v], top[v]);
    }
    Column sum{};
    for (int key = 0; key < count; ++key) {
      for (int v = 0; v < Vectors; ++v) {
        scores[key][v] = exp2(scores[key][v] - top[v]);
        sum[v] += scores[key][v];
      }
    }
    for (int v = 0; v < Vectors; ++v) {
      decay_[v] = exp2(row_max_[v] - top[v]);
      row_max_[v] = top[v];
      row_sum_[v] = row_sum_[v] * decay_[v] + sum[v];
    }
  }

  // Adds the block's weighted values to `Width` features of the results, from feature `first` on.
  template <int Width>
  void add_values(int count, int64_t first) {
    multiply<Width>(
        scores_, count, [this, first](int feature, int64_t key) { return (entries_[key] + first)[feature]; },
        [this, acc = acc_ + first](int feature, int v, Floats sum) {
          acc[feature][v] = acc[feature][v] * decay_[v] + sum;
        });
  }

  Column row_max_, row_sum_{}, decay_;
  std::array<QueryLanes, Vectors> queries_{};
  FloatEntries entries_;  // The block's keys, and then its values.
  Scoring scoring_;
  ChunkMask chunk_mask_;
  const Store& store_;
  const float* key_offset_;
  const float* value_offset_;
  Partial partial_;
  int64_t count_, dim_, value_dim_;
  Column* features_;  // [D]
  Column* acc_;       // [value_dim]
  Column* scores_;    // [kBlockKeys]
  float* widened_;    // [kBlockKeys, D in whole vectors]
};

}  // namespace jax_kv::JAX_KV_ISA
