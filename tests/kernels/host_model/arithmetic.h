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

// Only the 950 documents that integers wrap around, so a kernel has to ask: see wrapping_muls.
template <typename T>
using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, T>;
template <typename T>
T result(Wide<T> value) {
  if constexpr (std::is_integral_v<T>) {
    if (!integers_wrap) return narrowed<T>(value);
  }
  return static_cast<T>(value);
}

// The argument of Sqrt and Ln.
inline float positive(float value) {
  if (value <= 0) fail("the result for a value that is not positive is undocumented");
  return value;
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
  } else if (__builtin_isinf(value)) {
    result = 0x7C00;
  } else if (magnitude < 65520.0f) {
    result = ((bits + 0xFFF + (bits >> 13 & 1)) >> 13) - (112u << 10);
  }
  return {static_cast<uint16_t>(__builtin_signbit(value) ? result | 0x8000 : result)};
}

// Ties to even. As with half, overflow gives an odd NaN.
inline bfloat16_t round_to_bfloat16(float value) {
  const auto bits = __builtin_bit_cast(uint32_t, value);
  const auto rounded = static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  const bool overflows = (rounded & 0x7FFF) == 0x7F80 && !__builtin_isinf(value);
  return {value != value || overflows ? uint16_t{0x7FFF} : rounded};
}

enum class RoundMode { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_TRUNC };
inline RoundMode round_mode;  // of the running Cast

inline float round_to_whole(float value) {
  switch (round_mode) {
    case RoundMode::CAST_FLOOR: return __builtin_floorf(value);
    case RoundMode::CAST_CEIL: return __builtin_ceilf(value);
    case RoundMode::CAST_TRUNC: return __builtin_truncf(value);
    default: return __builtin_rintf(value);
  }
}

template <typename T>
T saturated(half value, float least, float most) {
  const float whole = round_to_whole(ordered(widen(value)));
  return static_cast<T>(whole < least ? least : whole > most ? most : whole);
}

// The casts below are legal on A2, A3 and 950 alike. The deleted overload stands for all others.
template <typename To, typename From>
void convert(To& dst, From src) = delete;
inline void convert(float& dst, half src) { dst = widen(src); }
inline void convert(float& dst, bfloat16_t src) { dst = float_from_bits(uint32_t{src.bits} << 16); }
inline void convert(float& dst, float src) { dst = round_to_whole(src); }
inline void convert(float& dst, int32_t src) { dst = static_cast<float>(src); }
inline void convert(half& dst, float src) { dst = round_to_half(src); }
inline void convert(half& dst, int8_t src) { dst = round_to_half(src); }
inline void convert(half& dst, uint8_t src) { dst = round_to_half(src); }
inline void convert(bfloat16_t& dst, float src) { dst = round_to_bfloat16(src); }
inline void convert(int8_t& dst, half src) { dst = saturated<int8_t>(src, -128, 127); }
inline void convert(uint8_t& dst, half src) { dst = saturated<uint8_t>(src, 0, 255); }
inline void convert(int16_t& dst, int32_t src) { dst = narrowed<int16_t>(src); }
inline void convert(int32_t& dst, int64_t src) { dst = narrowed<int32_t>(src); }
inline void convert(int64_t& dst, int32_t src) { dst = src; }
inline void convert(int32_t& dst, float src) {
  if (__builtin_fabsf(ordered(src)) >= 0x1p31f) fail("the result overflows");
  dst = static_cast<int32_t>(round_to_whole(src));
}

// A cast that cannot round takes CAST_NONE on every chip. One to a narrower float is modelled for
// CAST_RINT only.
template <typename To, typename From>
bool takes(RoundMode mode) {
  const bool widens = sizeof(To) > sizeof(From) && !std::is_integral_v<To>;
  if (widens || (std::is_integral_v<To> && std::is_integral_v<From>)) {
    return mode == RoundMode::CAST_NONE;
  }
  if (std::is_integral_v<To> || std::is_same_v<To, From>) return mode != RoundMode::CAST_NONE;
  return mode == RoundMode::CAST_RINT;
}

}  // namespace host_model
