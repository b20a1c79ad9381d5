// The vendor's vector instructions, in the overloads that the kernels call. Signatures follow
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

enum class RoundMode { CAST_NONE, CAST_RINT };
enum class CMPMODE { EQ };  // all that A2/A3 have for int32
enum class ReduceType { MAX };
enum class ReduceOrder { ORDER_VALUE_INDEX, ORDER_ONLY_VALUE };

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

namespace detail {

using namespace host_model;

template <typename T>
Operand operand(const LocalTensor<T>& tensor, uint32_t block_stride = 1,
                uint32_t repeat_stride = 8) {
  return {tensor.ref, sizeof(T), block_stride, repeat_stride};
}

template <typename T>
void with_scalar(const char* name, LaneFunction function, const LocalTensor<T>& dst,
                 const LocalTensor<T>& src, const T& scalar, int32_t count) {
  run_contiguous({name, function, operand(dst), operand(src), {}, &scalar}, count);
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

template <typename T>
LaneFunction minimum_with_scalar() {
  REQUIRE_TYPE(T, int32_t, float);
  return LANES(T, T, out = ordered(x) < s ? x : s);
}

template <typename T, typename U>
LaneFunction cast(RoundMode mode) {
  current.name = "Cast";
  if ((mode == RoundMode::CAST_NONE) != is_exact_cast<T, U>) {
    fail("this rounding mode is not legal for these types on every chip");
  }
  return LANES(T, U, convert(out, x));
}

}  // namespace detail

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& scalarValue, const int32_t& count) {
  REQUIRE_TYPE(T, int32_t, float);
  host_model::run_contiguous(
      {"Duplicate", LANES(T, T, out = s), detail::operand(dst), {}, {}, &scalarValue}, count);
}

template <typename T>
void Abs(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t& count) {
  REQUIRE_TYPE(T, float);
  detail::with_scalar("Abs", LANES(T, T, out = __builtin_fabsf(x)), dst, src, T{}, count);
}

template <typename T>
void Adds(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue,
          const int32_t& count) {
  REQUIRE_TYPE(T, int32_t);
  detail::with_scalar("Adds", LANES(T, T, out = host_model::narrowed<T>(int64_t{x} + s)), dst, src,
                      scalarValue, count);
}

template <typename T>
void Muls(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue,
          const int32_t& count) {
  REQUIRE_TYPE(T, int32_t);
  detail::with_scalar("Muls", LANES(T, T, out = host_model::narrowed<T>(int64_t{x} * s)), dst, src,
                      scalarValue, count);
}

template <typename T>
void Mins(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue,
          const int32_t& count) {
  detail::with_scalar("Mins", detail::minimum_with_scalar<T>(), dst, src, scalarValue, count);
}

template <typename T>
void Mins(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue, uint64_t mask,
          const uint8_t repeatTime, const UnaryRepeatParams& params) {
  host_model::run_strided({"Mins", detail::minimum_with_scalar<T>(),
                           detail::operand(dst, params.dstBlkStride, params.dstRepStride),
                           detail::operand(src, params.srcBlkStride, params.srcRepStride), {},
                           &scalarValue},
                          mask, repeatTime);
}

// Unsigned only: the signed form keeps the sign bit, unlike C++.
template <typename T>
void ShiftLeft(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue,
               const int32_t& count) {
  REQUIRE_TYPE(T, uint32_t);
  detail::with_scalar("ShiftLeft", LANES(T, T, out = x << host_model::shift_distance(s)), dst, src,
                      scalarValue, count);
}

template <typename T>
void ShiftRight(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue,
                const int32_t& count) {
  REQUIRE_TYPE(T, int32_t, uint32_t);
  detail::with_scalar("ShiftRight", LANES(T, T, out = x >> host_model::shift_distance(s)), dst, src,
                      scalarValue, count);
}

template <typename T>
void Or(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,
        const int32_t& count) {
  REQUIRE_TYPE(T, uint16_t);
  host_model::run_contiguous({"Or", LANES(T, T, out = x | y), detail::operand(dst),
                              detail::operand(src0), detail::operand(src1)},
                             count);
}

template <typename T>
void And(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,
         const int32_t& count) {
  REQUIRE_TYPE(T, uint16_t);
  host_model::run_contiguous({"And", LANES(T, T, out = x & y), detail::operand(dst),
                              detail::operand(src0), detail::operand(src1)},
                             count);
}

template <typename T>
void And(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,
         uint64_t mask, const uint8_t repeatTime, const BinaryRepeatParams& params) {
  REQUIRE_TYPE(T, uint16_t);
  detail::binary("And", LANES(T, T, out = x & y), dst, src0, src1, mask, repeatTime, params);
}

template <typename T>
void Max(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,
         uint64_t mask, const uint8_t repeatTime, const BinaryRepeatParams& params) {
  REQUIRE_TYPE(T, int32_t);
  detail::binary("Max", LANES(T, T, out = x > y ? x : y), dst, src0, src1, mask, repeatTime,
                 params);
}

#if __NPU_ARCH__ == 3510
enum class DivAlgo { INTRINSIC, PRECISION_0ULP_FTZ_FALSE };
struct DivConfig {
  DivAlgo algo;
};
constexpr DivConfig DEFAULT_DIV_CONFIG = {DivAlgo::INTRINSIC};

template <typename T, bool isSetMask = true, const DivConfig& config = DEFAULT_DIV_CONFIG>
void Div(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,
         uint64_t mask, const uint8_t repeatTime, const BinaryRepeatParams& params) {
  REQUIRE_TYPE(T, float);
  using host_model::flush_subnormal;
  host_model::LaneFunction divide = LANES(T, T, out = x / y);
  if (config.algo == DivAlgo::INTRINSIC) {
    divide = LANES(T, T, out = flush_subnormal(flush_subnormal(x) / flush_subnormal(y)));
  }
  detail::binary("Div", divide, dst, src0, src1, mask, repeatTime, params);
}
#else
template <typename T>
void Div(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,
         uint64_t mask, const uint8_t repeatTime, const BinaryRepeatParams& params) {
  REQUIRE_TYPE(T, float);
  detail::binary("Div", LANES(T, T, out = x / y), dst, src0, src1, mask, repeatTime, params);
}
#endif

template <typename T, typename U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode,
          const uint32_t count) {
  host_model::run_contiguous(
      {"Cast", detail::cast<T, U>(roundMode), detail::operand(dst), detail::operand(src)}, count);
}

template <typename T, typename U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode,
          const uint64_t mask, const uint8_t repeatTime, const UnaryRepeatParams& params) {
  host_model::run_strided({"Cast", detail::cast<T, U>(roundMode),
                           detail::operand(dst, params.dstBlkStride, params.dstRepStride),
                           detail::operand(src, params.srcBlkStride, params.srcRepStride)},
                          mask, repeatTime);
}

template <typename T>
void Copy(const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint64_t mask,
          const uint8_t repeatTime, const CopyRepeatParams& params) {
  REQUIRE_TYPE(T, uint16_t);
  host_model::run_strided({"Copy", LANES(T, T, out = x),
                           detail::operand(dst, params.dstStride, params.dstRepeatSize),
                           detail::operand(src, params.srcStride, params.srcRepeatSize)},
                          mask, repeatTime);
}

template <ReduceType reduceType, typename T, typename U>
void ReduceRepeat(const LocalTensor<T>& dst, const LocalTensor<U>& src, const int32_t mask,
                  const int32_t repeatTime, const int32_t dstRepStride, const int32_t srcBlkStride,
                  const int32_t srcRepStride, ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX) {
  REQUIRE_TYPE(T, float);
  REQUIRE_TYPE(U, float);
  host_model::current.name = "ReduceRepeat";
  if (order != ReduceOrder::ORDER_ONLY_VALUE) host_model::fail("this order interleaves indices");
  host_model::reduce_max(dst.ref, dstRepStride, detail::operand(src, srcBlkStride, srcRepStride),
                         mask, repeatTime);
}

template <typename T>
void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint8_t repeatTime,
          const BrcbRepeatParams& params) {
  REQUIRE_TYPE(T, int32_t, float);
  host_model::broadcast_to_blocks(detail::operand(dst, params.dstBlkStride, params.dstRepStride),
                                  src.ref, repeatTime);
}

template <typename T, typename U>
void Compares(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const T src1Scalar, CMPMODE,
              uint32_t count) {
  REQUIRE_TYPE(T, int32_t);
  REQUIRE_TYPE(U, uint8_t);
  host_model::compare_equal(dst.ref, src0.ref, src1Scalar, count);
}

template <typename T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
            const LocalTensor<uint32_t>& srcOffset, const uint32_t srcBaseAddr,
            const uint32_t count) {
  REQUIRE_TYPE(T, uint16_t, uint32_t);
  host_model::gather(dst.ref, src.ref, srcOffset.ref, srcBaseAddr, sizeof(T), count);
}

}  // namespace AscendC

#undef LANES
#undef REQUIRE_TYPE
