// The number formats of a cache. Each widens a vector's worth of stored numbers to float32, exactly.
#pragma once

#include <cstddef>
#include <cstdint>

#include "problem.h"
#include "simd.h"

#if defined(JAX_KV_AVX512) || defined(JAX_KV_AVX2)
#include <immintrin.h>
#elif defined(JAX_KV_NEON)
#include <arm_neon.h>
#endif

namespace jax_kv::JAX_KV_ISA {

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

#if defined(JAX_KV_AVX512)

// The masked forms, with every lane on, because GCC 12 warns about the insides of the plain ones.
constexpr __mmask16 kAll = 0xFFFF;
inline Floats from_float16(Halves bits) { return _mm512_maskz_cvtph_ps(kAll, bit_cast<__m256i>(bits)); }
inline Floats from_bfloat16(const std::byte* from) {
  const auto upper_halves = bit_cast<__m512i>(lane_numbers(EachLane{}) << 16);
  const __m512i bits = _mm512_castsi256_si512(load<__m256i>(from));
  return bit_cast<Floats>(_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, upper_halves, bits));
}
inline Ints bytes_to_ints(const std::byte* from) {
  return bit_cast<Ints>(_mm512_maskz_cvtepi8_epi32(kAll, load<__m128i>(from)));
}
inline Halves bytes_to_halves(const std::byte* from) {
  return bit_cast<Halves>(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}

#elif defined(JAX_KV_AVX2)

inline Floats from_float16(Halves bits) { return _mm256_cvtph_ps(bit_cast<__m128i>(bits)); }
inline Floats from_bfloat16(const std::byte* from) {
  const auto upper_halves =
      bit_cast<__m256i>(bit_cast<Bits>(lane_numbers(EachLane{})) * 0x02020000U + 0x01008080U);
  return bit_cast<Floats>(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)), upper_halves));
}
inline Ints bytes_to_ints(const std::byte* from) {
  return bit_cast<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}
inline Halves bytes_to_halves(const std::byte* from) {
  return bit_cast<Halves>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from))));
}

#elif defined(JAX_KV_NEON)

inline int16x4_t bytes_to_shorts(const std::byte* from) {
  return vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))));
}
inline Floats from_float16(Halves bits) { return vcvt_f32_f16(bit_cast<float16x4_t>(bits)); }
inline Floats from_bfloat16(const std::byte* from) {
  return bit_cast<Floats>(vshll_n_u16(load<uint16x4_t>(from), 16));
}
inline Ints bytes_to_ints(const std::byte* from) { return bit_cast<Ints>(vmovl_s16(bytes_to_shorts(from))); }
inline Halves bytes_to_halves(const std::byte* from) { return bit_cast<Halves>(bytes_to_shorts(from)); }

#else

// Subnormal halves are converted as integers, because XLA's threads flush subnormal floats to zero.
inline Floats from_float16(Halves bits) {
  const Bits wide = __builtin_convertvector(bits, Bits);
  const Ints magnitude = bit_cast<Ints>(wide & 0x7FFFU);
  const Ints rebias = magnitude < 0x7C00 ? splat(112 << 23) : splat(224 << 23);
  const Floats value =
      magnitude < 0x400 ? to_floats(magnitude) * 0x1p-24F : bit_cast<Floats>((magnitude << 13) + rebias);
  return bit_cast<Floats>(bit_cast<Bits>(value) | (wide & 0x8000U) << 16);
}
inline Floats from_bfloat16(const std::byte* from) {
  return bit_cast<Floats>(__builtin_convertvector(load<Halves>(from), Bits) << 16);
}
using Bytes = int8_t __attribute__((vector_size(kLanes)));
inline Ints bytes_to_ints(const std::byte* from) { return __builtin_convertvector(load<Bytes>(from), Ints); }
inline Halves bytes_to_halves(const std::byte* from) {
  return __builtin_convertvector(load<Bytes>(from), Halves);
}

#endif

// A quantised number is what `widen` gives, times `kUnit`, times its entry's scale. A negative scale says
// that an offset is added, as cache/quantize.py explains.
template <int64_t NumberBytes, int Unit = 1>
struct Encoding {
  static constexpr int64_t kBytes = NumberBytes;
  static constexpr bool kQuantised = NumberBytes == 1;
  static constexpr float kUnit = Unit;
};

struct Float32 : Encoding<4> {
  static Floats widen(const std::byte* from) { return load<Floats>(from); }
};

struct Float16 : Encoding<2> {
  static Floats widen(const std::byte* from) { return from_float16(load<Halves>(from)); }
};

struct Bfloat16 : Encoding<2> {
  static Floats widen(const std::byte* from) { return from_bfloat16(from); }
};

struct Int8 : Encoding<1> {
  static Floats widen(const std::byte* from) { return to_floats(bytes_to_ints(from)); }
};

// Moved into a float16, the bits of an e4m3 number are the same number over 256.
struct Fp8 : Encoding<1, 256> {
  static Floats widen(const std::byte* from) { return from_float16(bytes_to_halves(from) << 7 & 0xBFFF); }
};

// Calls `function` with the struct of this format.
template <class Function>
void with_format(Format format, Function function) {
  switch (format) {
    case Format::kFloat32: return function(Float32{});
    case Format::kFloat16: return function(Float16{});
    case Format::kBfloat16: return function(Bfloat16{});
    case Format::kInt8: return function(Int8{});
    case Format::kFp8: return function(Fp8{});
  }
}

}  // namespace jax_kv::JAX_KV_ISA
