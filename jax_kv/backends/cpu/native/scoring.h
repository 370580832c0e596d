// How the product of a query and a key becomes a logit: `Scoring.logits` in scoring.py, in base 2.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "problem.h"
#include "simd.h"

namespace jax_kv::JAX_KV_ISA {

// Each lane's query. The lanes may all have the same one.
struct QueryLanes {
  Ints low, high;
  Floats position, slope;

  static QueryLanes all(const Query& query) {
    return {splat(query.low), splat(query.high), splat(query.position), splat(query.slope)};
  }

  void set(int lane, const Query& query) {
    low[lane] = query.low;
    high[lane] = query.high;
    position[lane] = query.position;
    slope[lane] = query.slope;
  }
};

class Scoring {
 public:
  explicit Scoring(const Problem& problem)
      : scale_(problem.scale * kLog2E), cap_(problem.softcap * kLog2E), alibi_(problem.slopes != nullptr) {}

  // Queries are multiplied by this beforehand.
  float scale() const { return scale_; }

  // Every query that will be scored must be added, for `changes_nothing`.
  void add_query(const Query& query) {
    all_see_from_ = std::max(all_see_from_, query.low);
    all_see_until_ = std::min(all_see_until_, query.high);
  }

  // Whether every query's products with the keys at first .. stop - 1 are its logits already.
  bool changes_nothing(int64_t first, int64_t stop) const {
    return cap_ == 0 && !alibi_ && all_see_from_ <= first && stop <= all_see_until_;
  }

  // Each lane has the key at `keys`, which stands at `positions`. A key that its query does not see gets
  // -inf.
  Floats logits(Floats products, const QueryLanes& queries, Ints keys, Ints positions) const {
    if (cap_ != 0) products = cap_ * tanh(products * (1 / cap_));
    if (alibi_) products -= queries.slope * abs(queries.position - to_floats(positions));
    products = keys < queries.low ? hidden() : products;
    return keys < queries.high ? products : hidden();
  }

  // Hides the lanes in which the lowest bit of `marks` is clear.
  static Floats marked(Floats logits, Ints marks) { return (marks & 1) == 0 ? hidden() : logits; }

 private:
  static Floats hidden() { return splat(-std::numeric_limits<float>::infinity()); }

  float scale_, cap_;
  bool alibi_;
  int32_t all_see_from_ = 0, all_see_until_ = INT32_MAX;
};

}  // namespace jax_kv::JAX_KV_ISA
