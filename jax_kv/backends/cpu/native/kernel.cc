// The kernel for one split. This file is compiled once for each instruction set, into namespace JAX_KV_ISA.
#include <algorithm>
#include <cstdint>

#include "block.h"
#include "decode.h"
#include "formats.h"
#include "prefill.h"
#include "problem.h"
#include "simd.h"

namespace jax_kv::JAX_KV_ISA {
namespace {

template <class Softmax>
void run(const Split& split, float* scratch, const Partial& partial) {
  Softmax softmax(split, scratch, partial);
  for_each_block(split, Softmax::kBlockKeys,
                 [&](const Block& block, const Block& next) { softmax.step(block, next); });
  softmax.finish();
}

void attend(const Split& split, const Tiles& tiles, float* scratch, const Partial& partial) {
  const Store& store = split.tile.problem->store;
  const int64_t queries = split.tile.queries;
  if (queries <= std::min<int64_t>(kMostDecodeQueries, tiles.few_queries) && store.dim % kLanes == 0) {
    with_format(store.format, [&](auto stored) { run<Decode<decltype(stored)>>(split, scratch, partial); });
  } else {
    with_constant<kPrefillVectors>(ceil_div(queries, kLanes),
                                   [&](auto vectors) { run<Prefill<vectors>>(split, scratch, partial); });
  }
}

}  // namespace

extern const Kernel kKernel{JAX_KV_ISA_NAME, int64_t{kPrefillVectors} * kLanes,
                            Prefill<kPrefillVectors>::scratch_floats, attend};

}  // namespace jax_kv::JAX_KV_ISA
