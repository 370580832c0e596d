// Vectors as wide as the instruction set that this is compiled for, and arithmetic on them.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

// For code that works on its caller's sums, which a call would move from registers to memory.
#define JAX_KV_INLINE __attribute__((always_inline))

namespace jax_kv::JAX_KV_ISA {

#if defined(JAX_KV_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(JAX_KV_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using EachLane = std::make_integer_sequence<int, kLanes>;

// Calls `function` with `count`, or `Most` if that is less, as a constant. Its loops can then keep to
// registers.
template <int Most, class Function>
void with_constant(int64_t count, Function function) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, function);
  }
  function(std::integral_constant<int, Most>{});
}

// Covers 0 .. count - 1 with calls of `function(width, first)`. The width is a constant: `Width`, then 1.
template <int Width, class Function>
JAX_KV_INLINE inline void in_strips(int64_t count, Function function) {
  int64_t first = 0;
  for (; first + Width <= count; first += Width) function(std::integral_constant<int, Width>{}, first);
  for (; first < count; ++first) function(std::integral_constant<int, 1>{}, first);
}

template <class Value>
Value load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&from);
}

inline void store(float* to, Floats value) { std::memcpy(to, &value, sizeof value); }
inline Floats splat(float value) { return value - Floats{}; }
inline Ints splat(int32_t value) { return value - Ints{}; }
inline Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }  // `b`, if either is NaN.
inline Floats abs(Floats value) { return bit_cast<Floats>(bit_cast<Bits>(value) & 0x7FFFFFFFU); }

template <int... Lane>
constexpr Ints lane_numbers(std::integer_sequence<int, Lane...> /*lanes*/) {
  return Ints{Lane...};
}

// Lane i of the result is lane `Source::of(i)` of `a` followed by `b`.
template <class Source, int... Lane>
Floats shuffle(Floats a, Floats b, std::integer_sequence<int, Lane...> /*lanes*/) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Source::of(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{Source::of(Lane)...});
#endif
}

template <int Distance>
struct Swapped {
  static constexpr int of(int lane) { return lane ^ Distance; }
};

// All lanes combined into one number.
template <int Distance = kLanes / 2, class Combine>
float reduce(Floats value, Combine combine) {
  if constexpr (Distance == 0) {
    return value[0];
  } else {
    return reduce<Distance / 2>(combine(value, shuffle<Swapped<Distance>>(value, value, EachLane{})),
                                combine);
  }
}

// The even or the odd terms of two vectors that each hold the terms of `Sums` sums. Shuffles are cheapest
// within a quad of lanes, so up to four sums share each quad. After that, whole quads are paired.
template <int Sums, int Odd>
struct Terms {
  static constexpr int of(int lane) {
    const int quad = lane / 4;
    const int place = lane % 4;
    return Sums < 4 ? place / 2 * kLanes + 4 * quad + place % 2 * 2 + Odd : 4 * (2 * quad + Odd) + place;
  }
};

// Packs `Count` vectors, each with the terms of `Sums` sums, into one by adding terms together.
// When the result holds as many sums as it has lanes, they are complete and in order.
template <int Count, int Sums = 1>
JAX_KV_INLINE inline Floats fold(const Floats* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    constexpr int kHalf = Count / 2;
    const Floats a = fold<kHalf, Sums>(vectors);
    const Floats b = fold<kHalf, Sums>(vectors + kHalf);
    return shuffle<Terms<kHalf * Sums, 0>>(a, b, EachLane{}) +
           shuffle<Terms<kHalf * Sums, 1>>(a, b, EachLane{});
  }
}

// 2^x as `whole * (1 + fraction)`.
struct Power {
  Floats whole, fraction;
};

// For x < 127. From -127 down, -inf included, the power is exactly 0. NaN stays NaN.
inline Power power_of_two(Floats x) {
  constexpr float kRounder = 0x1.8p23F + 127;  // Adding it leaves a biased exponent in the lowest bits.
  x = max(splat(-127.F), x);
  const Floats rounded = x + kRounder;
  const Floats rest = x - (rounded - kRounder);
  // A minimax fit of (2^rest - 1) / rest on [-1/2, 1/2], good to float32's precision.
  Floats fit = 0.000154035006F * rest + 0.00133907353F;
  fit = fit * rest + 0.00961823761F;
  fit = fit * rest + 0.0555035733F;
  fit = fit * rest + 0.240226492F;
  fit = fit * rest + 0.693147182F;
  return {bit_cast<Floats>(bit_cast<Bits>(rounded) << 23), fit * rest};
}

inline Floats exp2(Floats x) {
  const auto [whole, fraction] = power_of_two(x);
  return whole * fraction + whole;
}

// By way of expm1, which keeps its precision near 0, where a high cap puts every score.
inline Floats tanh(Floats x) {
  const auto [whole, fraction] = power_of_two(abs(x) * -2.88539008F);  // 2 log2(e)
  const Floats expm1 = whole * fraction + (whole - 1);
  const Floats negative = expm1 / (expm1 + 2);
  return x < 0 ? negative : -negative;
}

}  // namespace jax_kv::JAX_KV_ISA
