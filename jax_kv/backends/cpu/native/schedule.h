// Cutting attention into splits, running them on a pool, and merging their results, as in Flash-Decoding.
#pragma once

#include <vector>

#include "problem.h"
#include "threads.h"

namespace jax_kv {

// Fills `out` and `lse` of each problem. They have the same shapes: several arise only under `vmap`.
void attend(const std::vector<Problem>& problems, const Kernel& kernel, const Tiles& tiles, const Pool& pool);

}  // namespace jax_kv
