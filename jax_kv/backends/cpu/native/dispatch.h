// Choosing an instruction set when the library is loaded.
#pragma once

#include <vector>

#include "problem.h"

namespace jax_kv {

// The kernels that this processor can run, fastest first.
const std::vector<const Kernel*>& runnable_kernels();

}  // namespace jax_kv
