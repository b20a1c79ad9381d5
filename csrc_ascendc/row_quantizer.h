// Symmetric int8 quantisation, with a scale for each row.
#pragma once

#include "float_rows.h"

namespace ascend_sfa {

// scale = max|x| / 127 and q = rint(x / scale). A row of zeros gets scale 0 and q = 0, and one that
// holds a NaN or an infinity gets a NaN scale and q = 0.
//
// No clamp is needed for rows of 16-bit values: the coarsest scale, that of the least bf16
// subnormal, still has ten significant bits, so |x / scale| stays below 127.2.
class RowQuantizer {
 public:
  __aicore__ inline void init(TPipe& pipe) {
    scales_ = allocate<float>(pipe, FloatRows::kMaxRows);
    divisors_ = allocate<float>(pipe, FloatRows::kMaxRows);
    non_finite_ = allocate<int32_t>(pipe, FloatRows::kMaxRows);
    finite_mask_ = allocate<int32_t>(pipe, FloatRows::kMaxRows);
    half_nans_ = allocate<int16_t>(pipe, FloatRows::kMaxRows);
  }

  // Returns q, as whole numbers in half, the only type that casts to int8. It lies in rows.work.
  __aicore__ inline LocalTensor<half> quantize(FloatRows& rows) {
    lanes_ = static_cast<int32_t>(rows.lanes());
    find_maxima(rows);
    derive_scales();
    rows.with_each_row<Operation::kDivide>(divisors_);
    rows.with_each_row<Operation::kAnd>(finite_mask_.ReinterpretCast<float>());
    return whole_halves(rows);
  }

  __aicore__ static inline LocalTensor<half> whole_halves(FloatRows& rows) {
    const LocalTensor<half> rounded = rows.work.ReinterpretCast<half>();
    // Rounding to half first would turn quotients that are merely near a tie into ties.
    Cast(rows.values, rows.values, RoundMode::CAST_RINT, rows.count());
    PipeBarrier<PIPE_V>();
    Cast(rounded, rows.values, RoundMode::CAST_RINT, rows.count());
    PipeBarrier<PIPE_V>();
    return rounded;
  }

  // After quantize(), one of these two writes the bits of a scale for each of rows.lanes().
  __aicore__ inline void store_float_scales(const LocalTensor<uint32_t>& bits) {
    constexpr int32_t kFloatNanBits = 0x7FC00000;
    Muls(non_finite_, non_finite_, kFloatNanBits, lanes_);
    PipeBarrier<PIPE_V>();
    Or(as_bits(bits), as_bits(scales_), as_bits(non_finite_), 2 * lanes_);
    PipeBarrier<PIPE_V>();
  }

  // These saturate, since an infinite scale would make the indexer's scores NaN.
  __aicore__ inline void store_half_scales(const LocalTensor<uint16_t>& bits) {
    constexpr int32_t kHalfNanBits = 0x7E00;
    constexpr float kHalfMax = 65504.0f;
    Mins(scales_, scales_, kHalfMax, lanes_);
    Muls(non_finite_, non_finite_, kHalfNanBits, lanes_);
    PipeBarrier<PIPE_V>();
    narrow(bits, scales_, kFloat16, static_cast<uint32_t>(lanes_));
    Cast(half_nans_, non_finite_, RoundMode::CAST_NONE, static_cast<uint32_t>(lanes_));
    PipeBarrier<PIPE_V>();
    Or(bits, bits, as_bits(half_nans_), lanes_);
    PipeBarrier<PIPE_V>();
  }

 private:
  static constexpr int32_t kInfinityBits = 0x7F800000;
  static constexpr int32_t kOneBits = 0x3F800000;

  // Leaves max|x| in scales_, with infinity standing for a NaN too. The vendor does not say how its
  // float maximum treats NaN, so an integer minimum removes them first.
  __aicore__ inline void find_maxima(FloatRows& rows) {
    const LocalTensor<int32_t> magnitudes = rows.work.ReinterpretCast<int32_t>();
    const int32_t count = static_cast<int32_t>(rows.count());
    Abs(rows.work, rows.values, count);
    PipeBarrier<PIPE_V>();
    Mins(magnitudes, magnitudes, kInfinityBits, count);
    PipeBarrier<PIPE_V>();
    rows.reduce_work<ReduceType::MAX>(scales_);
  }

  // The scale of a row that is not finite is left at 0.
  __aicore__ inline void derive_scales() {
    const LocalTensor<int32_t> scale_bits = scales_.ReinterpretCast<int32_t>();
    const LocalTensor<int32_t> divisor_bits = divisors_.ReinterpretCast<int32_t>();

    Adds(finite_mask_, scale_bits, -kInfinityBits, lanes_);
    Duplicate(divisors_, 127.0f, lanes_);
    PipeBarrier<PIPE_V>();
    ShiftRight(finite_mask_, finite_mask_, 31, lanes_);
    PipeBarrier<PIPE_V>();
    Adds(non_finite_, finite_mask_, 1, lanes_);
    And(as_bits(scale_bits), as_bits(scale_bits), as_bits(finite_mask_), 2 * lanes_);
    PipeBarrier<PIPE_V>();
    FloatRows::apply<Operation::kDivide>(scales_, divisors_, static_cast<uint64_t>(lanes_), 1,
                                         BinaryRepeatParams());
    PipeBarrier<PIPE_V>();

    // divisor = scale == 0 ? 1 : scale
    Adds(divisor_bits, scale_bits, -1, lanes_);
    PipeBarrier<PIPE_V>();
    Mins(divisor_bits, divisor_bits, 0, lanes_);
    PipeBarrier<PIPE_V>();
    Muls(divisor_bits, divisor_bits, -kOneBits, lanes_);
    PipeBarrier<PIPE_V>();
    Or(as_bits(divisor_bits), as_bits(divisor_bits), as_bits(scale_bits), 2 * lanes_);
    PipeBarrier<PIPE_V>();
  }

  int32_t lanes_ = 0;
  LocalTensor<float> scales_;
  LocalTensor<float> divisors_;
  LocalTensor<int32_t> non_finite_;   // 0 or 1
  LocalTensor<int32_t> finite_mask_;  // all ones or all zeros
  LocalTensor<int16_t> half_nans_;
};

}  // namespace ascend_sfa
