// Symmetric int8 quantisation of 128-value tiles.
#pragma once

#include "vector_helpers.h"

namespace ascend_sfa {

// scale = max|x| / 127 and q = rint(x / scale). A tile of zeros, or one that holds a NaN or an
// infinity, gets scale 0 and q = 0; the caller turns non_finite() into its own NaN.
//
// No clamp is needed: the coarsest scale, that of the least bf16 subnormal, still has ten
// significant bits, so |x / scale| stays below 127.2.
class TileQuantizer {
 public:
  static constexpr uint32_t kMaxTiles = 64;

  __aicore__ inline void init(TPipe& pipe, int32_t dtype) {
    is_bf16_ = dtype == kBfloat16;
    pipe.InitBuffer(values_, kMaxTiles * kTileWidth * sizeof(float));
    pipe.InitBuffer(work_, kMaxTiles * kTileWidth * sizeof(float));
    pipe.InitBuffer(scales_, kMaxTiles * sizeof(float));
    pipe.InitBuffer(divisors_, kMaxTiles * sizeof(float));
    pipe.InitBuffer(non_finite_, kMaxTiles * sizeof(int32_t));
    pipe.InitBuffer(finite_mask_, kMaxTiles * sizeof(int32_t));
    pipe.InitBuffer(divisor_blocks_, kMaxTiles * kBlockBytes);
    pipe.InitBuffer(finite_mask_blocks_, kMaxTiles * kBlockBytes);
  }

  // `input` holds `tiles` tiles of bf16 or fp16. The results are ready for the next instruction.
  __aicore__ inline void quantize(const LocalTensor<uint16_t>& input, uint32_t tiles) {
    // Brcb reads the per-tile vectors a block at a time.
    const uint32_t lanes = round_up(tiles, kWordsPerBlock);
    widen(input, tiles * kTileWidth);
    find_maxima(tiles, static_cast<int32_t>(lanes));
    derive_scales(static_cast<int32_t>(lanes));
    divide_and_round(tiles, static_cast<uint8_t>(lanes / kWordsPerBlock));
  }

  // q, as whole numbers in half, the only type that casts to int8. [tiles, 128]
  __aicore__ inline LocalTensor<half> rounded() { return work_.Get<half>(); }
  // Per tile, the scale and a 0 or 1. The caller may overwrite both.
  __aicore__ inline LocalTensor<float> scales() { return scales_.Get<float>(); }
  __aicore__ inline LocalTensor<int32_t> non_finite() { return non_finite_.Get<int32_t>(); }

 private:
  static constexpr int32_t kInfinityBits = 0x7F800000;
  static constexpr int32_t kOneBits = 0x3F800000;
  static constexpr uint8_t kFloatTileBlocks = kTileWidth * sizeof(float) / kBlockBytes;
  static constexpr uint8_t kHalfTileBlocks = kTileWidth * sizeof(half) / kBlockBytes;

  __aicore__ inline void widen(const LocalTensor<uint16_t>& input, uint32_t count) {
    if (is_bf16_) {
      Cast(values_.Get<float>(), input.ReinterpretCast<bfloat16_t>(), RoundMode::CAST_NONE, count);
    } else {
      Cast(values_.Get<float>(), input.ReinterpretCast<half>(), RoundMode::CAST_NONE, count);
    }
    PipeBarrier<PIPE_V>();
  }

  // Leaves max|x| in scales_, with infinity standing for a NaN too. The vendor does not say how its
  // float maximum treats NaN, so magnitudes are compared as integers until none is left.
  __aicore__ inline void find_maxima(uint32_t tiles, int32_t lanes) {
    const LocalTensor<int32_t> magnitudes = work_.Get<int32_t>();
    const uint8_t repeats = static_cast<uint8_t>(tiles);
    Duplicate(scales(), 0.0f, lanes);
    Abs(work_.Get<float>(), values_.Get<float>(), static_cast<int32_t>(tiles * kTileWidth));
    PipeBarrier<PIPE_V>();
    Max(magnitudes, magnitudes, magnitudes[kWordsPerRepeat], kWordsPerRepeat, repeats,
        BinaryRepeatParams(1, 1, 1, kFloatTileBlocks, kFloatTileBlocks, kFloatTileBlocks));
    PipeBarrier<PIPE_V>();
    Mins(magnitudes, magnitudes, kInfinityBits, kWordsPerRepeat, repeats,
         UnaryRepeatParams(1, 1, kFloatTileBlocks, kFloatTileBlocks));
    PipeBarrier<PIPE_V>();
    ReduceRepeat<ReduceType::MAX>(scales(), work_.Get<float>(), kWordsPerRepeat, repeats, 1, 1,
                                  kFloatTileBlocks, ReduceOrder::ORDER_ONLY_VALUE);
    PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void derive_scales(int32_t lanes) {
    const LocalTensor<int32_t> scale_bits = scales_.Get<int32_t>();
    const LocalTensor<int32_t> divisor_bits = divisors_.Get<int32_t>();
    const LocalTensor<int32_t> finite_mask = finite_mask_.Get<int32_t>();

    Adds(finite_mask, scale_bits, -kInfinityBits, lanes);
    Duplicate(divisors_.Get<float>(), 127.0f, lanes);
    PipeBarrier<PIPE_V>();
    ShiftRight(finite_mask, finite_mask, 31, lanes);
    PipeBarrier<PIPE_V>();
    Adds(non_finite(), finite_mask, 1, lanes);
    And(as_bits(scale_bits), as_bits(scale_bits), as_bits(finite_mask), 2 * lanes);
    PipeBarrier<PIPE_V>();
    divide(scales(), divisors_.Get<float>(), static_cast<uint64_t>(lanes), 1, BinaryRepeatParams());
    PipeBarrier<PIPE_V>();

    // divisor = scale == 0 ? 1 : scale
    Adds(divisor_bits, scale_bits, -1, lanes);
    PipeBarrier<PIPE_V>();
    Mins(divisor_bits, divisor_bits, 0, lanes);
    PipeBarrier<PIPE_V>();
    Muls(divisor_bits, divisor_bits, -kOneBits, lanes);
    PipeBarrier<PIPE_V>();
    Or(as_bits(divisor_bits), as_bits(divisor_bits), as_bits(scale_bits), 2 * lanes);
    PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void divide_and_round(uint32_t tiles, uint8_t lane_blocks) {
    const LocalTensor<float> values = values_.Get<float>();
    const LocalTensor<float> divisors = divisor_blocks_.Get<float>();
    const LocalTensor<int32_t> finite_mask = finite_mask_blocks_.Get<int32_t>();
    const uint8_t repeats = static_cast<uint8_t>(tiles);
    const uint32_t count = tiles * kTileWidth;

    // A block per tile, which a block stride of 0 then spreads over the whole tile.
    Brcb(divisors, divisors_.Get<float>(), lane_blocks, BrcbRepeatParams(1, 8));
    Brcb(finite_mask, finite_mask_.Get<int32_t>(), lane_blocks, BrcbRepeatParams(1, 8));
    PipeBarrier<PIPE_V>();
    for (uint32_t column = 0; column < kTileWidth; column += kWordsPerRepeat) {
      divide(values[column], divisors, kWordsPerRepeat, repeats,
             BinaryRepeatParams(1, 1, 0, kFloatTileBlocks, kFloatTileBlocks, 1));
    }
    PipeBarrier<PIPE_V>();
    // Rounding to half first would turn quotients that are merely near a tie into ties.
    Cast(values, values, RoundMode::CAST_RINT, count);
    PipeBarrier<PIPE_V>();
    Cast(rounded(), values, RoundMode::CAST_RINT, count);
    PipeBarrier<PIPE_V>();
    And(as_bits(rounded()), as_bits(rounded()), as_bits(finite_mask), kTileWidth, repeats,
        BinaryRepeatParams(1, 1, 0, kHalfTileBlocks, kHalfTileBlocks, 1));
    PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void divide(const LocalTensor<float>& values,
                                const LocalTensor<float>& divisors, uint64_t mask, uint8_t repeats,
                                const BinaryRepeatParams& strides) {
#if defined(__NPU_ARCH__) && __NPU_ARCH__ == 3510
    // The 950's default is off by up to 1 ulp and flushes subnormals.
    static constexpr DivConfig kExact = {DivAlgo::PRECISION_0ULP_FTZ_FALSE};
    Div<float, true, kExact>(values, values, divisors, mask, repeats, strides);
#else
    Div(values, values, divisors, mask, repeats, strides);
#endif
  }

  bool is_bf16_ = false;
  TBuf<TPosition::VECCALC> values_;
  TBuf<TPosition::VECCALC> work_;  // magnitudes, then the rounded values
  TBuf<TPosition::VECCALC> scales_;
  TBuf<TPosition::VECCALC> divisors_;
  TBuf<TPosition::VECCALC> non_finite_;
  TBuf<TPosition::VECCALC> finite_mask_;  // all ones or all zeros
  TBuf<TPosition::VECCALC> divisor_blocks_;
  TBuf<TPosition::VECCALC> finite_mask_blocks_;
};

}  // namespace ascend_sfa
