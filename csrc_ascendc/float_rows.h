// A batch of rows in fp32, and what the kernels around the attention do to it.
#pragma once

#include "row_io.h"

namespace ascend_sfa {

#if defined(__NPU_ARCH__) && __NPU_ARCH__ == 3510
// The 950's default is off by up to 1 ulp and flushes subnormals.
constexpr DivConfig kExactDivision = {DivAlgo::PRECISION_0ULP_FTZ_FALSE};
#endif

enum class Operation { kAdd, kSubtract, kMultiply, kDivide, kAnd };

// Rows lie back to back. Every method leaves its result ready for the next instruction.
class FloatRows {
 public:
  static constexpr uint32_t kMaxValues = 8192;
  static constexpr uint32_t kMaxRows = kMaxValues / kTileWidth;
  // For a row of any other width than a tile's, instructions are issued row by row.
  static constexpr uint32_t kMaxWideRows = 16;
  // A rope table holds each angle twice, and only its first half is read.
  static constexpr uint32_t kAngles = kRopeWidth / 2;

  // `dtype` is the 16-bit type that rows come in and are rounded to.
  __aicore__ inline void init(TPipe& pipe, int32_t dtype) {
    dtype_ = dtype;
    values = allocate<float>(pipe, kMaxValues);
    work = allocate<float>(pipe, kMaxValues);
    partial_ = allocate<float>(pipe, kMaxWideRows * kWordsPerRepeat);
    statistics_ = allocate<float>(pipe, kMaxRows);
    blocks_ = allocate<float>(pipe, kMaxRows * kWordsPerBlock);
  }

  // The width is a multiple of 64.
  __aicore__ inline void load(const LocalTensor<uint16_t>& input, uint32_t rows, uint32_t width) {
    reshape(rows, width);
    widen(values, input, dtype_, count());
    PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void reshape(uint32_t rows, uint32_t width) {
    rows_ = rows;
    width_ = width;
  }

  __aicore__ inline void store(const LocalTensor<uint16_t>& output) {
    narrow(output, values, dtype_, count());
    PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void add(const LocalTensor<uint16_t>& input) {
    widen(work, input, dtype_, count());
    PipeBarrier<PIPE_V>();
    Add(values, values, work, static_cast<int32_t>(count()));
    PipeBarrier<PIPE_V>();
  }

  // Where separate operators would hand on a 16-bit tensor, the same rounding is made here.
  __aicore__ inline void round() {
    store(as_bits(work));
    load(as_bits(work), rows_, width_);
  }

  __aicore__ inline void rms_norm(const LocalTensor<float>& weight, float epsilon) {
    const int32_t lanes = static_cast<int32_t>(this->lanes());
    Mul(work, values, values, static_cast<int32_t>(count()));
    PipeBarrier<PIPE_V>();
    find_means();
    Adds(statistics_, statistics_, epsilon, lanes);
    Duplicate(work, 1.0f, lanes);
    PipeBarrier<PIPE_V>();
    Sqrt(statistics_, statistics_, lanes);
    PipeBarrier<PIPE_V>();
    Div(statistics_, work, statistics_, lanes);
    PipeBarrier<PIPE_V>();
    with_each_row<Operation::kMultiply>(statistics_);
    combine<Operation::kMultiply>(weight, false);
  }

  __aicore__ inline void layer_norm(const LocalTensor<float>& weight,
                                    const LocalTensor<float>& bias, float epsilon) {
    Muls(work, values, 1.0f, static_cast<int32_t>(count()));
    PipeBarrier<PIPE_V>();
    find_means();
    with_each_row<Operation::kSubtract>(statistics_);
    rms_norm(weight, epsilon);
    combine<Operation::kAdd>(bias, false);
  }

  // Rotates the first 64 values of each row. The tables hold kAngles values for each row, or once
  // for all if `shared`. Pairs are neighbours if `interleaved`, and end up 32 apart in any case.
  __aicore__ inline void rotate(const LocalTensor<uint16_t>& cos_table,
                                const LocalTensor<uint16_t>& sin_table, bool shared,
                                bool interleaved) {
    constexpr uint32_t kPart = kMaxRows * kAngles;
    constexpr uint8_t kPartStride = kAngles / kWordsPerBlock;
    const LocalTensor<float> first = work, second = work[kPart];
    const LocalTensor<float> cos = work[2 * kPart], sin = work[3 * kPart];
    const LocalTensor<float> low = values, high = values[kAngles];
    const uint8_t rows = static_cast<uint8_t>(rows_);
    const uint8_t stride = static_cast<uint8_t>(width_ / kWordsPerBlock);
    const uint8_t table_stride = shared ? 0 : kPartStride;

    widen(cos, cos_table, dtype_, shared ? kAngles : rows_ * kAngles);
    widen(sin, sin_table, dtype_, shared ? kAngles : rows_ * kAngles);
    if (interleaved) {
      split_pairs(first, second, rows, stride);
    } else {
      Muls(first, low, 1.0f, kAngles, rows, UnaryRepeatParams(1, 1, kPartStride, stride));
      Muls(second, high, 1.0f, kAngles, rows, UnaryRepeatParams(1, 1, kPartStride, stride));
    }
    PipeBarrier<PIPE_V>();
    const BinaryRepeatParams to_rows(1, 1, 1, stride, kPartStride, table_stride);
    Mul(low, first, cos, kAngles, rows, to_rows);
    Mul(high, second, cos, kAngles, rows, to_rows);
    PipeBarrier<PIPE_V>();
    const BinaryRepeatParams in_place(1, 1, 1, kPartStride, kPartStride, table_stride);
    Mul(first, first, sin, kAngles, rows, in_place);
    Mul(second, second, sin, kAngles, rows, in_place);
    PipeBarrier<PIPE_V>();
    const BinaryRepeatParams onto_rows(1, 1, 1, stride, stride, kPartStride);
    Sub(low, low, second, kAngles, rows, onto_rows);
    Add(high, high, first, kAngles, rows, onto_rows);
    PipeBarrier<PIPE_V>();
  }

  // The product of tiles with Sylvester's Hadamard matrix, as a fast transform. A pass puts the
  // sums of neighbours before their differences, and seven passes restore the natural order.
  __aicore__ inline void hadamard() {
    constexpr float kEntry = 0.08837890625f;  // 1 / sqrt(128), rounded to bf16
    const LocalTensor<float> even = work, odd = work[kMaxValues / 2];
    const uint8_t rows = static_cast<uint8_t>(rows_);
    const BinaryRepeatParams to_rows(1, 1, 1, kTileBlocks, kRepeatBlocks, kRepeatBlocks);
    Muls(values, values, kEntry, static_cast<int32_t>(count()));
    PipeBarrier<PIPE_V>();
    for (uint32_t span = 1; span < kTileWidth; span *= 2) {
      split_pairs(even, odd, static_cast<uint16_t>(2 * rows), kRepeatBlocks);
      PipeBarrier<PIPE_V>();
      Add(values, even, odd, kWordsPerRepeat, rows, to_rows);
      Sub(values[kWordsPerRepeat], even, odd, kWordsPerRepeat, rows, to_rows);
      PipeBarrier<PIPE_V>();
    }
  }

  // The sum or the maximum of each row of `work`, which it overwrites. Spare lanes become 0.
  template <ReduceType kind>
  __aicore__ inline void reduce_work(const LocalTensor<float>& results) {
    const int32_t rows = static_cast<int32_t>(rows_);
    Duplicate(results, 0.0f, static_cast<int32_t>(lanes()));
    if (width_ == kTileWidth) {
      fold<kind>(kWordsPerRepeat, rows_, kTileBlocks);
      ReduceRepeat<kind>(results, work, kWordsPerRepeat, rows, 1, 1, kTileBlocks,
                         ReduceOrder::ORDER_ONLY_VALUE);
    } else {
      int32_t parts = static_cast<int32_t>(width_ / kWordsPerRepeat);
      // Two reductions of 64 cover 4,096 values. A wider row is the only one of its batch.
      constexpr uint32_t kCovered = kWordsPerRepeat * kWordsPerRepeat;
      if (width_ > kCovered) {
        fold<kind>(kCovered, (width_ - kCovered) / kWordsPerRepeat, kRepeatBlocks);
        parts = kWordsPerRepeat;
      }
      for (uint32_t row = 0; row < rows_; ++row) {
        ReduceRepeat<kind>(partial_[row * kWordsPerRepeat], work[row * width_], kWordsPerRepeat,
                           parts, 1, 1, kRepeatBlocks, ReduceOrder::ORDER_ONLY_VALUE);
      }
      PipeBarrier<PIPE_V>();
      ReduceRepeat<kind>(results, partial_, parts, rows, 1, 1, kRepeatBlocks,
                         ReduceOrder::ORDER_ONLY_VALUE);
    }
    PipeBarrier<PIPE_V>();
  }

  // Combines every value with its row's element of `per_row`, which has lanes() of them.
  template <Operation operation>
  __aicore__ inline void with_each_row(const LocalTensor<float>& per_row) {
    // A block for each row, which a block stride of 0 then spreads over the row.
    Brcb(blocks_, per_row, static_cast<uint8_t>(lanes() / kWordsPerBlock), BrcbRepeatParams(1, 8));
    PipeBarrier<PIPE_V>();
    combine<operation>(blocks_, true);
  }

  // dst = dst (operation) other
  template <Operation operation>
  __aicore__ static inline void apply(const LocalTensor<float>& dst,
                                      const LocalTensor<float>& other, uint64_t mask,
                                      uint8_t repeats, const BinaryRepeatParams& strides) {
    if constexpr (operation == Operation::kAdd) {
      Add(dst, dst, other, mask, repeats, strides);
    } else if constexpr (operation == Operation::kSubtract) {
      Sub(dst, dst, other, mask, repeats, strides);
    } else if constexpr (operation == Operation::kMultiply) {
      Mul(dst, dst, other, mask, repeats, strides);
    } else if constexpr (operation == Operation::kAnd) {
      And(as_bits(dst), as_bits(dst), as_bits(other), 2 * mask, repeats, strides);
    } else {
#if defined(__NPU_ARCH__) && __NPU_ARCH__ == 3510
      Div<float, true, kExactDivision>(dst, dst, other, mask, repeats, strides);
#else
      Div(dst, dst, other, mask, repeats, strides);
#endif
    }
  }

  __aicore__ inline uint32_t count() const { return rows_ * width_; }
  // Brcb reads a value for each row, a whole block of them at a time.
  __aicore__ inline uint32_t lanes() const { return round_up(rows_, kWordsPerBlock); }

  LocalTensor<float> values;
  LocalTensor<float> work;  // any method may overwrite it

 private:
  static constexpr uint8_t kRepeatBlocks = kWordsPerRepeat / kWordsPerBlock;
  static constexpr uint8_t kTileBlocks = kTileWidth / kWordsPerBlock;

  // Merges into runs of 64 values of `work`, `stride` blocks apart, those `distance` further on.
  template <ReduceType kind>
  __aicore__ inline void fold(uint32_t distance, uint32_t runs, uint8_t stride) {
    const BinaryRepeatParams strides(1, 1, 1, stride, stride, stride);
    if constexpr (kind == ReduceType::SUM) {
      Add(work, work, work[distance], kWordsPerRepeat, static_cast<uint8_t>(runs), strides);
    } else {
      Max(work, work, work[distance], kWordsPerRepeat, static_cast<uint8_t>(runs), strides);
    }
    PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void find_means() {
    reduce_work<ReduceType::SUM>(statistics_);
    const float share = 1.0f / static_cast<float>(static_cast<int32_t>(width_));
    Muls(statistics_, statistics_, share, static_cast<int32_t>(lanes()));
    PipeBarrier<PIPE_V>();
  }

  // `other` has a block for each row, or else a value for each column.
  template <Operation operation>
  __aicore__ inline void combine(const LocalTensor<float>& other, bool by_row) {
    const uint8_t block_step = by_row ? 0 : 1;
    if (width_ == kTileWidth) {
      const BinaryRepeatParams strides(1, 1, block_step, kTileBlocks, kTileBlocks, by_row ? 1 : 0);
      for (uint32_t column = 0; column < kTileWidth; column += kWordsPerRepeat) {
        apply<operation>(values[column], other[by_row ? 0 : column], kWordsPerRepeat,
                         static_cast<uint8_t>(rows_), strides);
      }
    } else {
      const BinaryRepeatParams strides(1, 1, block_step, kRepeatBlocks, kRepeatBlocks,
                                       by_row ? 0 : kRepeatBlocks);
      for (uint32_t row = 0; row < rows_; ++row) {
        apply<operation>(values[row * width_], other[by_row ? row * kWordsPerBlock : 0],
                         kWordsPerRepeat, static_cast<uint8_t>(width_ / kWordsPerRepeat), strides);
      }
    }
    PipeBarrier<PIPE_V>();
  }

  // The even and the odd elements of runs of 64 values, which start `stride` blocks apart.
  __aicore__ inline void split_pairs(const LocalTensor<float>& even, const LocalTensor<float>& odd,
                                     uint16_t runs, uint8_t stride) {
    constexpr uint8_t kEvenPattern = 1, kOddPattern = 2;
    uint64_t kept = 0;
    GatherMask(even, values, kEvenPattern, false, 0, GatherMaskParams(1, runs, stride, 0), kept);
    GatherMask(odd, values, kOddPattern, false, 0, GatherMaskParams(1, runs, stride, 0), kept);
  }

  int32_t dtype_ = kBfloat16;
  uint32_t rows_ = 0;
  uint32_t width_ = 0;
  LocalTensor<float> partial_;     // of a wide row, a result for each 64 values
  LocalTensor<float> statistics_;  // a value for each row
  LocalTensor<float> blocks_;
};

}  // namespace ascend_sfa
