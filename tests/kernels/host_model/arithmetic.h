// What a vector instruction does to one element. Where the vendor's documents leave a result open,
// these fail or give a value that no test expects, so a kernel cannot come to depend on it.
#pragma once

#include <type_traits>

#include "machine.h"

// Storage only: kernels do no scalar arithmetic in these types.
struct half {
  uint16_t bits;
};
struct bfloat16_t {
  uint16_t bits;
};

namespace host_model {

template <typename T, typename... Types>
constexpr bool is_one_of = (std::is_same_v<T, Types> || ...);

inline float float_from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

template <typename T>
T ordered(T value) {
  if (value != value) fail("the result for NaN is undocumented");
  return value;
}

template <typename T>
T narrowed(int64_t value) {
  if (value != static_cast<T>(value)) fail("the result overflows");
  return static_cast<T>(value);
}

inline uint32_t shift_distance(int64_t distance) {
  if (distance < 0 || distance > 31) fail("the shift is outside 0-31");
  return static_cast<uint32_t>(distance);
}

inline float flush_subnormal(float value) {
  return __builtin_fabsf(value) < 0x1p-126f ? __builtin_copysignf(0, value) : value;
}

inline float widen(half value) {
  const uint32_t magnitude = value.bits & 0x7FFFu;
  const float result = magnitude >= 0x7C00  ? float_from_bits(0x7F800000 | magnitude << 13)
                       : magnitude >= 0x400 ? float_from_bits((magnitude << 13) + (112u << 23))
                                            : static_cast<float>(magnitude) * 0x1p-24f;
  return value.bits & 0x8000 ? -result : result;
}

// Ties to even. Overflow depends on the core's saturation mode, so it gives an odd NaN here.
inline half round_to_half(float value) {
  const float magnitude = __builtin_fabsf(value);
  const auto bits = __builtin_bit_cast(uint32_t, magnitude);
  uint32_t result = 0x7FFF;
  if (magnitude < 0x1p-14f) {
    result = static_cast<uint32_t>(__builtin_rintf(magnitude * 0x1p24f));
  } else if (magnitude < 65520.0f) {
    result = ((bits + 0xFFF + (bits >> 13 & 1)) >> 13) - (112u << 10);
  }
  return {static_cast<uint16_t>(__builtin_signbit(value) ? result | 0x8000 : result)};
}

// The casts below are legal on A2, A3 and 950 alike. A deleted overload is one that none has.
template <typename To, typename From>
void convert(To& dst, From src) = delete;
inline void convert(float& dst, half src) { dst = widen(src); }
inline void convert(float& dst, bfloat16_t src) { dst = float_from_bits(uint32_t{src.bits} << 16); }
inline void convert(float& dst, float src) { dst = __builtin_rintf(src); }
inline void convert(half& dst, float src) { dst = round_to_half(src); }
inline void convert(int16_t& dst, int32_t src) { dst = narrowed<int16_t>(src); }
inline void convert(int8_t& dst, half src) {
  const float rounded = __builtin_rintf(ordered(widen(src)));
  dst = static_cast<int8_t>(rounded < -128 ? -128 : rounded > 127 ? 127 : rounded);
}

// Whether a cast takes CAST_NONE rather than a rounding mode.
template <typename To, typename From>
constexpr bool is_exact_cast = sizeof(To) > sizeof(From) || std::is_integral_v<From>;

}  // namespace host_model
