#include "dispatch.h"

#include <vector>

#include "problem.h"

namespace jax_kv {

// CMakeLists.txt builds the instruction sets that the target architecture has.
namespace avx512 {
extern const Kernel kKernel;
}
namespace avx2 {
extern const Kernel kKernel;
}
namespace neon {
extern const Kernel kKernel;
}
namespace baseline {
extern const Kernel kKernel;
}

const std::vector<const Kernel*>& runnable_kernels() {
  static const auto kernels = [] {
    std::vector<const Kernel*> found;
#if defined(__x86_64__)
    // Every processor with both has F16C too, which not every compiler can ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        found.push_back(&avx512::kKernel);
      }
      found.push_back(&avx2::kKernel);
    }
#elif defined(__aarch64__)
    found.push_back(&neon::kKernel);
#endif
    found.push_back(&baseline::kKernel);
    return found;
  }();
  return kernels;
}

}  // namespace jax_kv
