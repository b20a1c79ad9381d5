// The vendor's vector instructions, as far as kernels need them. Signatures follow
// CANN 9.1. Each takes only element types that A2, A3 and 950 all support.
#pragma once

#include "tensors.h"

#define REQUIRE_TYPE(T, ...) \
  static_assert(host_model::is_one_of<T, __VA_ARGS__>, "unsupported element type")

// A LaneFunction that runs `statement` on each lane, with out, x, y and the scalar s in scope.
#define LANES(Out, In, statement)                                                         \
  [](void* dst_lanes, const void* a, const void* b, const void* scalar, uint32_t lanes) { \
    [[maybe_unused]] const In s = scalar ? *static_cast<const In*>(scalar) : In{};        \
    for (uint32_t lane = 0; lane < lanes; ++lane) {                                       \
      Out& out = static_cast<Out*>(dst_lanes)[lane];                                      \
      [[maybe_unused]] const In& x = static_cast<const In*>(a)[lane];                     \
      [[maybe_unused]] const In& y = static_cast<const In*>(b)[lane];                     \
      statement;                                                                          \
    }                                                                                     \
  }

namespace AscendC {

using host_model::RoundMode;
using CMPMODE = host_model::Comparison;
using ReduceType = host_model::Reduction;
enum class ReduceOrder { ORDER_VALUE_INDEX, ORDER_ONLY_VALUE, ORDER_ONLY_INDEX };
enum class SELMODE { VSEL_TENSOR_SCALAR_MODE, VSEL_TENSOR_TENSOR_MODE };

struct UnaryRepeatParams {
  UnaryRepeatParams(uint16_t dst_block, uint16_t src_block, uint8_t dst_repeat, uint8_t src_repeat)
      : dstBlkStride(dst_block), srcBlkStride(src_block), dstRepStride(dst_repeat),
        srcRepStride(src_repeat) {}

  uint16_t dstBlkStride, srcBlkStride;
  uint8_t dstRepStride, srcRepStride;
};

struct BinaryRepeatParams {
  BinaryRepeatParams() {}
  BinaryRepeatParams(uint8_t dst_block, uint8_t src0_block, uint8_t src1_block, uint8_t dst_repeat,
                     uint8_t src0_repeat, uint8_t src1_repeat)
      : dstBlkStride(dst_block), src0BlkStride(src0_block), src1BlkStride(src1_block),
        dstRepStride(dst_repeat), src0RepStride(src0_repeat), src1RepStride(src1_repeat) {}

  uint8_t dstBlkStride = 1, src0BlkStride = 1, src1BlkStride = 1;
  uint8_t dstRepStride = 8, src0RepStride = 8, src1RepStride = 8;
};

struct CopyRepeatParams {
  CopyRepeatParams(uint16_t dst_block, uint16_t src_block, uint16_t dst_repeat, uint16_t src_repeat)
      : dstStride(dst_block), srcStride(src_block), dstRepeatSize(dst_repeat),
        srcRepeatSize(src_repeat) {}

  uint16_t dstStride, srcStride, dstRepeatSize, srcRepeatSize;
};

struct BrcbRepeatParams {
  BrcbRepeatParams(uint16_t dst_block, uint16_t dst_repeat)
      : dstBlkStride(dst_block), dstRepStride(dst_repeat) {}

  uint16_t dstBlkStride, dstRepStride;
};

struct GatherMaskParams {
  GatherMaskParams(uint8_t src_block, uint16_t repeats, uint16_t src_repeat, uint8_t pattern_repeat)
      : src0BlockStride(src_block), repeatTimes(repeats), src0RepeatStride(src_repeat),
        src1RepeatStride(pattern_repeat) {}

  uint8_t src0BlockStride;
  uint16_t repeatTimes, src0RepeatStride;
  uint8_t src1RepeatStride;
};

namespace detail {

using namespace host_model;

template <typename T>
Operand operand(const LocalTensor<T>& tensor, uint32_t block_stride = 1,
                uint32_t repeat_stride = 8) {
  return {tensor.ref, sizeof(T), block_stride, repeat_stride};
}

template <typename T, typename U>
void unary(const char* name, LaneFunction function, const LocalTensor<T>& dst,
           const LocalTensor<U>& src, const void* scalar, uint64_t mask, uint8_t repeats,
           const UnaryRepeatParams& strides) {
  run_strided({name, function, operand(dst, strides.dstBlkStride, strides.dstRepStride),
               operand(src, strides.srcBlkStride, strides.srcRepStride), {}, scalar},
              mask, repeats);
}

template <typename T>
void binary(const char* name, LaneFunction function, const LocalTensor<T>& dst,
            const LocalTensor<T>& src0, const LocalTensor<T>& src1, uint64_t mask, uint8_t repeats,
            const BinaryRepeatParams& strides) {
  run_strided({name, function, operand(dst, strides.dstBlkStride, strides.dstRepStride),
               operand(src0, strides.src0BlkStride, strides.src0RepStride),
               operand(src1, strides.src1BlkStride, strides.src1RepStride)},
              mask, repeats);
}

template <typename T, typename U>
LaneFunction cast(RoundMode mode) {
  current.name = "Cast";
  if (!takes<T, U>(mode)) fail("this rounding mode is not legal for these types on every chip");
  round_mode = mode;
  return LANES(T, U, convert(out, x));
}

template <typename T, typename U>
void compare(const char* name, const LocalTensor<U>& dst, const LocalTensor<T>& src0,
             const Operand& src1, T scalar, CMPMODE mode, uint32_t count) {
  REQUIRE_TYPE(T, int32_t, float);
  REQUIRE_TYPE(U, uint8_t);
  compare_words(name, dst.ref, src0.ref, src1, __builtin_bit_cast(uint32_t, scalar),
                std::is_same_v<T, float>, mode, count);
}

}  // namespace detail

// Each macro gives an instruction in two forms: for the first `count` elements, and for repeats.

#define LANES_OF(Name, value, ...)            \
  namespace detail {                          \
  template <typename T>                       \
  LaneFunction Name##_lanes() {               \
    REQUIRE_TYPE(T, __VA_ARGS__);             \
    return LANES(T, T, out = T(value));       \
  }                                           \
  }

#define UNARY(Name, ...)                                                                          \
  LANES_OF(Name, __VA_ARGS__)                                                                     \
  template <typename T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t& count) {         \
    host_model::run_contiguous(                                                                   \
        {#Name, detail::Name##_lanes<T>(), detail::operand(dst), detail::operand(src)}, count);   \
  }                                                                                               \
  template <typename T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint64_t mask,                  \
            const uint8_t repeatTime, const UnaryRepeatParams& params) {                          \
    detail::unary(#Name, detail::Name##_lanes<T>(), dst, src, nullptr, mask, repeatTime, params); \
  }

#define WITH_SCALAR(Name, ...)                                                                    \
  LANES_OF(Name, __VA_ARGS__)                                                                     \
  template <typename T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalar,                \
            const int32_t& count) {                                                               \
    host_model::run_contiguous({#Name, detail::Name##_lanes<T>(), detail::operand(dst),           \
                                detail::operand(src), {}, &scalar},                               \
                               count);                                                            \
  }                                                                                               \
  template <typename T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalar, uint64_t mask, \
            const uint8_t repeatTime, const UnaryRepeatParams& params) {                          \
    detail::unary(#Name, detail::Name##_lanes<T>(), dst, src, &scalar, mask, repeatTime, params); \
  }

#define BINARY(Name, ...)                                                                        \
  LANES_OF(Name, __VA_ARGS__)                                                                    \
  template <typename T>                                                                          \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,   \
            const int32_t& count) {                                                              \
    host_model::run_contiguous({#Name, detail::Name##_lanes<T>(), detail::operand(dst),          \
                                detail::operand(src0), detail::operand(src1)},                   \
                               count);                                                           \
  }                                                                                              \
  template <typename T>                                                                          \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,   \
            uint64_t mask, const uint8_t repeatTime, const BinaryRepeatParams& params) {         \
    detail::binary(#Name, detail::Name##_lanes<T>(), dst, src0, src1, mask, repeatTime, params); \
  }

// Rsqrt is absent: the vendor says that it misses 2e-4, and recommends Sqrt and Div.
UNARY(Abs, __builtin_fabsf(x), float)
UNARY(Sqrt, __builtin_sqrtf(positive(x)), float)
// The 950 flushes subnormals in these two.
UNARY(Exp, flush_subnormal(__builtin_expf(x)), float)
UNARY(Ln, __builtin_logf(positive(flush_subnormal(x))), float)
UNARY(Not, ~x, uint16_t)

WITH_SCALAR(Adds, result<T>(Wide<T>{x} + s), int32_t, float)
WITH_SCALAR(Muls, result<T>(Wide<T>{x} * s), int32_t, float)
WITH_SCALAR(Maxs, ordered(x) > s ? x : s, int32_t, float)
WITH_SCALAR(Mins, ordered(x) < s ? x : s, int32_t, float)
// Unsigned only: the signed form keeps the sign bit, unlike C++.
WITH_SCALAR(ShiftLeft, x << shift_distance(s), uint32_t)
WITH_SCALAR(ShiftRight, x >> shift_distance(s), int32_t, uint32_t)

BINARY(Add, result<T>(Wide<T>{x} + y), int32_t, float)
BINARY(Sub, result<T>(Wide<T>{x} - y), int32_t, float)
BINARY(Mul, result<T>(Wide<T>{x} * y), int32_t, float)
BINARY(Max, ordered(x) > ordered(y) ? x : y, int32_t, float)
BINARY(Min, ordered(x) < ordered(y) ? x : y, int32_t, float)
BINARY(And, x & y, uint16_t)
BINARY(Or, x | y, uint16_t)

#if __NPU_ARCH__ == 3510
BINARY(Div, flush_subnormal(flush_subnormal(x) / flush_subnormal(y)), float)

enum class DivAlgo { INTRINSIC, PRECISION_0ULP_FTZ_FALSE };
struct DivConfig {
  DivAlgo algo;
};

template <typename T, bool isSetMask, const DivConfig& config>
void Div(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,
         uint64_t mask, const uint8_t repeatTime, const BinaryRepeatParams& params) {
  host_model::LaneFunction divide = LANES(T, T, out = x / y);
  if (config.algo == DivAlgo::INTRINSIC) divide = detail::Div_lanes<T>();
  detail::binary("Div", divide, dst, src0, src1, mask, repeatTime, params);
}
#else
BINARY(Div, x / y, float)
#endif

LANES_OF(Duplicate, s, uint16_t, int32_t, uint32_t, float)

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& scalar, const int32_t& count) {
  host_model::run_contiguous(
      {"Duplicate", detail::Duplicate_lanes<T>(), detail::operand(dst), {}, {}, &scalar}, count);
}

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& scalar, uint64_t mask, const uint8_t repeatTime,
               const uint16_t dstBlockStride, const uint8_t dstRepeatStride) {
  host_model::run_strided({"Duplicate", detail::Duplicate_lanes<T>(),
                           detail::operand(dst, dstBlockStride, dstRepeatStride), {}, {}, &scalar},
                          mask, repeatTime);
}

template <typename T>
void CreateVecIndex(LocalTensor<T> dst, const T& firstValue, uint32_t count) {
  REQUIRE_TYPE(T, int32_t, float);
  static host_model::Wide<T> next;
  next = firstValue;
  host_model::run_contiguous(
      {"CreateVecIndex", LANES(T, T, out = host_model::result<T>(next++)), detail::operand(dst)},
      count);
}

template <typename T, typename U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode,
          const uint32_t count) {
  host_model::run_contiguous(
      {"Cast", detail::cast<T, U>(roundMode), detail::operand(dst), detail::operand(src)}, count);
}

template <typename T, typename U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode,
          const uint64_t mask, const uint8_t repeatTime, const UnaryRepeatParams& params) {
  detail::unary("Cast", detail::cast<T, U>(roundMode), dst, src, nullptr, mask, repeatTime, params);
}

template <typename T>
void Copy(const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint64_t mask,
          const uint8_t repeatTime, const CopyRepeatParams& params) {
  REQUIRE_TYPE(T, uint16_t, half, bfloat16_t, int32_t, uint32_t, float);
  host_model::run_strided({"Copy", LANES(T, T, out = x),
                           detail::operand(dst, params.dstStride, params.dstRepeatSize),
                           detail::operand(src, params.srcStride, params.srcRepeatSize)},
                          mask, repeatTime);
}

// Within UB it runs on the vector pipe.
template <typename T>
void DataCopy(const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint32_t count) {
  host_model::current.name = "DataCopy";
  if (count * sizeof(T) % host_model::kBlockBytes != 0) host_model::fail("a partial block is lost");
  host_model::run_contiguous(
      {"DataCopy", LANES(T, T, out = x), detail::operand(dst), detail::operand(src)}, count);
}

template <ReduceType reduceType, typename T, typename U>
void ReduceRepeat(const LocalTensor<T>& dst, const LocalTensor<U>& src, const int32_t mask,
                  const int32_t repeatTime, const int32_t dstRepStride, const int32_t srcBlkStride,
                  const int32_t srcRepStride, ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX) {
  REQUIRE_TYPE(T, float);
  REQUIRE_TYPE(U, float);
  host_model::current.name = "ReduceRepeat";
  if (reduceType != ReduceType::SUM && order == ReduceOrder::ORDER_VALUE_INDEX) {
    host_model::fail("this order interleaves indices");
  }
  host_model::reduce(reduceType, order == ReduceOrder::ORDER_ONLY_INDEX, dst.ref, dstRepStride,
                     detail::operand(src, srcBlkStride, srcRepStride), mask, repeatTime);
}

template <typename T>
void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint8_t repeatTime,
          const BrcbRepeatParams& params) {
  REQUIRE_TYPE(T, uint16_t, int32_t, uint32_t, float);
  host_model::broadcast_to_blocks(detail::operand(dst, params.dstBlkStride, params.dstRepStride),
                                  src.ref, repeatTime);
}

template <typename T, typename U>
void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,
             CMPMODE cmpMode, uint32_t count) {
  detail::compare("Compare", dst, src0, detail::operand(src1), T{}, cmpMode, count);
}

template <typename T, typename U>
void Compares(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const T src1Scalar,
              CMPMODE cmpMode, uint32_t count) {
  detail::compare("Compares", dst, src0, {}, src1Scalar, cmpMode, count);
}

// Floats only on A2/A3. It moves bits, so integers pass through ReinterpretCast.
template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& selMask, const LocalTensor<T>& src0,
            T src1, SELMODE selMode, uint32_t count) {
  REQUIRE_TYPE(T, float);
  REQUIRE_TYPE(U, uint8_t, uint16_t, uint32_t, uint64_t);
  if (selMode != SELMODE::VSEL_TENSOR_SCALAR_MODE) host_model::fail("Select has the wrong mode");
  host_model::select_words(dst.ref, selMask.ref, src0.ref, {}, __builtin_bit_cast(uint32_t, src1),
                           count);
}

template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& selMask, const LocalTensor<T>& src0,
            const LocalTensor<T>& src1, SELMODE selMode, uint32_t count) {
  REQUIRE_TYPE(T, float);
  REQUIRE_TYPE(U, uint8_t, uint16_t, uint32_t, uint64_t);
  if (selMode != SELMODE::VSEL_TENSOR_TENSOR_MODE) host_model::fail("Select has the wrong mode");
  host_model::select_words(dst.ref, selMask.ref, src0.ref, detail::operand(src1), 0, count);
}

// With `reduceMode` a repeat takes `mask` elements, and without it 256 bytes.
template <typename T, typename U>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src0,
                const LocalTensor<U>& src1Pattern, const bool reduceMode, const uint32_t mask,
                const GatherMaskParams& params, uint64_t& rsvdCnt) {
  REQUIRE_TYPE(T, uint16_t, half, bfloat16_t, int32_t, uint32_t, float);
  static_assert(std::is_unsigned_v<U> && sizeof(U) == sizeof(T), "unsupported element type");
  rsvdCnt = host_model::compact(
      dst.ref, detail::operand(src0, params.src0BlockStride, params.src0RepeatStride),
      detail::operand(src1Pattern, 1, params.src1RepeatStride), 0,
      reduceMode ? mask : host_model::kRepeatBytes / sizeof(T), params.repeatTimes);
}

template <typename T>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const uint8_t src1Pattern,
                const bool reduceMode, const uint32_t mask, const GatherMaskParams& params,
                uint64_t& rsvdCnt) {
  REQUIRE_TYPE(T, uint16_t, half, bfloat16_t, int32_t, uint32_t, float);
  rsvdCnt = host_model::compact(
      dst.ref, detail::operand(src0, params.src0BlockStride, params.src0RepeatStride), {},
      src1Pattern, reduceMode ? mask : host_model::kRepeatBytes / sizeof(T), params.repeatTimes);
}

template <typename T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
            const LocalTensor<uint32_t>& srcOffset, const uint32_t srcBaseAddr,
            const uint32_t count) {
  REQUIRE_TYPE(T, uint16_t, half, bfloat16_t, int32_t, uint32_t, float);
  host_model::gather(dst.ref, src.ref, srcOffset.ref, srcBaseAddr, sizeof(T), count);
}

}  // namespace AscendC

#undef BINARY
#undef WITH_SCALAR
#undef UNARY
#undef LANES_OF
#undef LANES
#undef REQUIRE_TYPE
