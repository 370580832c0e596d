# Builds the CPU kernel. `pip install` runs this through scikit-build-core, and goes on without the kernel
# if it fails.
cmake_minimum_required(VERSION 3.20)
project(jax_kv LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(FATAL_ERROR "The CPU kernel needs the vector extensions of GCC or Clang.")
endif()

option(JAX_KV_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
set(XLA_INCLUDE_DIR "" CACHE PATH "XLA's FFI headers. The default is those of the building Python's jaxlib")
if(NOT XLA_INCLUDE_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='/include')"
    OUTPUT_VARIABLE XLA_INCLUDE_DIR COMMAND_ERROR_IS_FATAL ANY)
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Fused multiply-adds, but never -ffast-math: masking and the overflow flags depend on infinity and NaN.
add_compile_options(-fno-fast-math -ffp-contract=fast -Wall -Wextra)
if(JAX_KV_SANITIZE)
  add_compile_options(-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

set(native jax_kv/backends/cpu/native)
add_library(kernel MODULE ${native}/dispatch.cc ${native}/handler.cc ${native}/schedule.cc)
target_include_directories(kernel SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
set_target_properties(kernel PROPERTIES PREFIX lib OUTPUT_NAME jax_kv SUFFIX .so)
install(TARGETS kernel LIBRARY DESTINATION jax_kv/backends/cpu)

# Compiles kernel.cc once more, with the given flags. Of several copies of a standard library function the
# linker keeps the first, so add instruction sets from the oldest to the newest.
# There is no -march=native, because a wheel must run on other machines.
function(add_instruction_set name)
  add_library(${name} STATIC ${native}/kernel.cc)
  target_compile_definitions(${name} PRIVATE JAX_KV_ISA=${name} JAX_KV_ISA_NAME="${name}")
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(kernel PRIVATE ${name})
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGET_IS_X86_64)
check_cxx_symbol_exists(__aarch64__ "" TARGET_IS_AARCH64)
add_instruction_set(baseline)
if(TARGET_IS_X86_64)
  add_instruction_set(avx2 -DJAX_KV_AVX2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -DJAX_KV_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
elseif(TARGET_IS_AARCH64)
  add_instruction_set(neon -DJAX_KV_NEON)
endif()
