// Attention for a few queries, where reading the cache is the cost. Features lie across the lanes, so each
// key and value goes from where it lies into a register once, and serves all the queries there.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>

#include "block.h"
#include "chunk_mask.h"
#include "formats.h"
#include "problem.h"
#include "scoring.h"
#include "simd.h"

namespace jax_kv::JAX_KV_ISA {

// A group of queries, times a strip of keys or of a value's vectors, fills half the registers with sums.
constexpr int kDecodeGroup = 4;
constexpr int kDecodeStrip = kRegisters / 2 / kDecodeGroup;
constexpr int kMostDecodeQueries = 4 * kDecodeGroup;

// Weights are taken against a row_max that is raised only when a logit passes it by this much, in base 2.
// That is rare, so the exponentials need not wait for a maximum across lanes.
constexpr float kHeadroom = 8;

// The online softmax of a few queries, over entries in format `Stored` that are whole vectors long.
template <class Stored>
class Decode {
 public:
  static constexpr int kBlockKeys = 32;  // Also how far ahead it prefetches.

  // `scratch` has room for the queries' features. Results are accumulated in `partial` itself.
  Decode(const Split& split, float* scratch, const Partial& partial)
      : scoring_(*split.tile.problem),
        chunk_mask_(split),
        partial_(partial),
        count_(split.tile.queries),
        vectors_(ceil_div(split.tile.problem->dim, kLanes)),
        value_vectors_(ceil_div(split.tile.problem->value_dim, kLanes)),
        features_(scratch),
        value_offset_(split.tile.value_offset()),
        value_dim_(split.tile.problem->value_dim) {
    const float* key_offset = split.tile.key_offset();
    std::fill_n(scratch, count_ * vectors_ * kLanes, 0.F);
    for (int64_t q = 0; q < count_; ++q, scratch += vectors_ * kLanes) {
      const Query query = split.query(q);
      queries_[q] = QueryLanes::all(query);
      scoring_.add_query(query);
      for (int64_t d = 0; d < split.tile.problem->dim; ++d) scratch[d] = query.features[d] * scoring_.scale();
      std::fill_n(partial.acc(q), value_vectors_ * kLanes, 0.F);
      row_max_[q] = kFloor;
      row_sum_[q] = offset_sum_[q] = Floats{};
      Floats products{};
      for (int64_t d = 0; key_offset && d < vectors_ * kLanes; d += kLanes)
        products += load<Floats>(scratch + d) * load<Floats>(key_offset + d);
      offset_score_[q] = reduce(products, std::plus<>());
    }
  }

  // Memory is never left idle: values are prefetched while keys are read, and the next keys while values are.
  void step(const Block& block, const Block& next) {
    for (int64_t query = 0; query < count_; query += kDecodeGroup) {
      with_constant<kDecodeGroup>(count_ - query, [&](auto group) { attend<group>(block, next, query); });
    }
  }

  void finish() const {
    for (int64_t q = 0; q < count_; ++q) {
      partial_.row_max(q) = row_max_[q];
      partial_.row_sum(q) = reduce(row_sum_[q], std::plus<>());
      if (!value_offset_) continue;
      const float weight = reduce(offset_sum_[q], std::plus<>());
      for (int64_t d = 0; d < value_dim_; ++d) partial_.acc(q)[d] += weight * value_offset_[d];
    }
  }

 private:
  static constexpr int64_t kVectorBytes = kLanes * Stored::kBytes;
  // Keys read side by side share each load of a query. float32 keys are consumed faster than memory can
  // deliver, so some prefetches are dropped. Read one by one, they get the processor's own prefetcher too.
  static constexpr int kKeyStrip = Stored::kBytes == 4 ? 1 : kDecodeStrip;

  // How far to unroll a loop whose steps read `vectors` vectors: enough to pay for prefetching and counting.
  static constexpr int unroll(int vectors) { return std::max(1, 8 / vectors); }

  // One block, for `Group` queries from `query` on.
  template <int Group>
  [[gnu::flatten]] void attend(const Block& block, const Block& next, int64_t query) {
    Prefetcher values(block.values, vectors_ * kVectorBytes);
    for (int key = 0; key < block.count; key += kLanes) {
      Floats products[Group];
      multiply_keys(products, block, query, key, values);
      weigh(products, block, query, key);
    }
    Prefetcher keys(next.keys, value_vectors_ * kVectorBytes);
    in_strips<kDecodeStrip>(value_vectors_, [&](auto width, int64_t first) {
      add_values<Group, width>(block, query, first, keys);
    });
  }

  // The products of each query with one vector's worth of keys.
  template <int Group>
  void multiply_keys(Floats (&products)[Group], const Block& block, int64_t query, int first_key,
                     Prefetcher& ahead) const {
    constexpr int kStrips = kLanes / kKeyStrip;
    const float* features = features_ + query * vectors_ * kLanes;
    Floats folded[Group][kStrips];
    for (int strip = 0; strip < kStrips; ++strip) {
      const std::byte* const* keys = &block.keys.data[first_key + strip * kKeyStrip];
      Floats sums[Group][kKeyStrip] = {};
      in_strips<unroll(kKeyStrip)>(vectors_, [&](auto width, int64_t first) JAX_KV_INLINE {
        ahead.advance<kKeyStrip * width * kVectorBytes>();
        for (int64_t v = 0; v < width; ++v) {
          Floats stored[kKeyStrip];
          for (int k = 0; k < kKeyStrip; ++k) stored[k] = Stored::widen(keys[k] + (first + v) * kVectorBytes);
          for (int q = 0; q < Group; ++q) {
            const auto part = load<Floats>(features + (q * vectors_ + first + v) * kLanes);
            for (int k = 0; k < kKeyStrip; ++k) sums[q][k] += stored[k] * part;
          }
        }
      });
      for (int q = 0; q < Group; ++q) folded[q][strip] = fold<kKeyStrip>(sums[q]);
    }
    for (int q = 0; q < Group; ++q) products[q] = fold<kStrips, kKeyStrip>(folded[q]);
  }

  // From products with the keys' codes to products with the keys. A negative scale calls for the offset.
  template <int Group>
  void dequantise(Floats (&products)[Group], Floats stored_scales, int64_t query) const {
    const Floats scales = stored_scales * Stored::kUnit;
    for (int q = 0; q < Group; ++q)
      products[q] = products[q] * scales + (scales < 0 ? splat(offset_score_[query + q]) : Floats{});
  }

  // Turns the products into the weights of the values. Scales are applied here, once for a whole entry.
  template <int Group>
  void weigh(Floats (&scores)[Group], const Block& block, int64_t query, int key) {
    if constexpr (Stored::kQuantised) dequantise(scores, load<Floats>(&block.keys.scales[key]), query);
    if (const int64_t first = int64_t{block.first} + key; chunk_mask_.applies_before(first + kLanes)) {
      for (int q = 0; q < Group; ++q) scores[q] = masked_logits(scores[q], query + q, first);
    } else if (!scoring_.changes_nothing(first, first + kLanes)) {
      const Ints keys = lane_numbers(EachLane{}) + static_cast<int32_t>(first);
      for (int q = 0; q < Group; ++q) scores[q] = scoring_.logits(scores[q], queries_[query + q], keys, keys);
    }
    Floats excess{};
    for (int q = 0; q < Group; ++q) excess = max(scores[q] - row_max_[query + q], excess);
    if (reduce(excess, max) > kHeadroom) {
      for (int q = 0; q < Group; ++q) raise_row_max(query + q, scores[q], weights_[q], key);
    }
    for (int q = 0; q < Group; ++q) {
      Floats weights = exp2(scores[q] - row_max_[query + q]);
      row_sum_[query + q] += weights;
      if constexpr (Stored::kQuantised) {
        const Floats scales = load<Floats>(&block.values.scales[key]) * Stored::kUnit;
        if (value_offset_) offset_sum_[query + q] += scales < 0 ? weights : Floats{};
        weights *= scales;
      }
      store(&weights_[q][key], weights);
    }
  }

  [[gnu::noinline]] Floats masked_logits(Floats products, int64_t query, int64_t first) const {
    const Ints lanes = lane_numbers(EachLane{});
    Ints positions{};
    for (int lane = 0; lane < kLanes; ++lane) positions[lane] = chunk_mask_.position(first + lane);
    const Floats logits =
        scoring_.logits(products, queries_[query], lanes + static_cast<int32_t>(first), positions);
    return Scoring::marked(logits, splat(chunk_mask_.marks(query, first)) >> lanes);
  }

  // Rescales all that was taken against the old maximum, which includes the block's first `count` weights.
  void raise_row_max(int64_t query, Floats logits, float* weights, int count) {
    const float row_max = reduce(max(logits, splat(row_max_[query])), max);
    const Floats decay = exp2(splat(row_max_[query] - row_max));
    row_max_[query] = row_max;
    row_sum_[query] *= decay;
    offset_sum_[query] *= decay;
    for (int key = 0; key < count; key += kLanes) store(weights + key, load<Floats>(weights + key) * decay);
    float* acc = partial_.acc(query);
    for (int64_t d = 0; d < value_vectors_ * kLanes; d += kLanes)
      store(acc + d, load<Floats>(acc + d) * decay);
  }

  // Adds the block's weighted values to `Width` vectors of each query's result.
  template <int Group, int Width>
  void add_values(const Block& block, int64_t query, int64_t first_vector, Prefetcher& ahead) {
    Floats sums[Group][Width] = {};
    in_strips<unroll(Width)>(block.count, [&](auto keys, int64_t first_key) JAX_KV_INLINE {
      ahead.advance<keys * Width * kVectorBytes>();
      for (int k = 0; k < keys; ++k) {
        const std::byte* value = block.values.data[first_key + k] + first_vector * kVectorBytes;
        for (int v = 0; v < Width; ++v) {
          const Floats stored = Stored::widen(value + v * kVectorBytes);
          for (int q = 0; q < Group; ++q) sums[q][v] += stored * weights_[q][first_key + k];
        }
      }
    });
    for (int q = 0; q < Group; ++q) {
      float* acc = partial_.acc(query + q) + first_vector * kLanes;
      for (int64_t v = 0; v < Width; ++v)
        store(acc + v * kLanes, load<Floats>(acc + v * kLanes) + sums[q][v]);
    }
  }

  alignas(kLineBytes) float weights_[kDecodeGroup][kBlockKeys];
  Floats row_sum_[kMostDecodeQueries];     // The lanes are added up at the end.
  Floats offset_sum_[kMostDecodeQueries];  // The part of row_sum_ whose values have the offset added.
  QueryLanes queries_[kMostDecodeQueries];
  float row_max_[kMostDecodeQueries];
  float offset_score_[kMostDecodeQueries];  // Each query's product with the keys' offset.
  Scoring scoring_;
  ChunkMask chunk_mask_;
  Partial partial_;
  int64_t count_, vectors_, value_vectors_;
  const float* features_;
  const float* value_offset_;
  int64_t value_dim_;
};

}  // namespace jax_kv::JAX_KV_ISA
