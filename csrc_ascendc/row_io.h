// Moving rows between global memory and UB, and dealing them to the cores.
#pragma once

#include "vector_helpers.h"

namespace ascend_sfa {

// Scratch space. Copies to and from global memory need VECIN or VECOUT.
template <typename T, TPosition position = TPosition::VECCALC>
__aicore__ inline LocalTensor<T> allocate(TPipe& pipe, uint32_t count) {
  TBuf<position> buffer;
  pipe.InitBuffer(buffer, static_cast<uint32_t>(count * sizeof(T)));
  return buffer.template Get<T>();
}

// `dtype` is kBfloat16 or kFloat16, whose bits the 16-bit tensor holds.
__aicore__ inline void widen(const LocalTensor<float>& dst, const LocalTensor<uint16_t>& src,
                             int32_t dtype, uint32_t count) {
  if (dtype == kBfloat16) {
    Cast(dst, src.ReinterpretCast<bfloat16_t>(), RoundMode::CAST_NONE, count);
  } else {
    Cast(dst, src.ReinterpretCast<half>(), RoundMode::CAST_NONE, count);
  }
}

__aicore__ inline void narrow(const LocalTensor<uint16_t>& dst, const LocalTensor<float>& src,
                              int32_t dtype, uint32_t count) {
  if (dtype == kBfloat16) {
    Cast(dst.ReinterpretCast<bfloat16_t>(), src, RoundMode::CAST_RINT, count);
  } else {
    Cast(dst.ReinterpretCast<half>(), src, RoundMode::CAST_RINT, count);
  }
}

// `count` rows of `width` elements, which start `stride` elements apart in global memory. In UB
// each takes whole blocks.
template <typename T>
class GlobalRows {
 public:
  __aicore__ inline GlobalRows() {}
  __aicore__ inline GlobalRows(GM_ADDR base, uint32_t width, uint64_t stride)
      : base_(base), width_(width), stride_(stride) {}

  __aicore__ inline bool exists() const { return base_ != nullptr; }

  // The same rows, moved on by `elements`.
  __aicore__ inline GlobalRows shifted(uint64_t elements) const {
    return GlobalRows(base_ + elements * sizeof(T), width_, stride_);
  }

  // Takes every `step`th row, from `first` on.
  __aicore__ inline void read(const LocalTensor<T>& dst, uint64_t first, uint32_t count = 1,
                              uint32_t step = 1) const {
    const DataCopyExtParams copy(static_cast<uint16_t>(count), row_bytes(), gap_bytes(step), 0, 0);
    DataCopyPad(dst, span(first, count, step), copy, DataCopyPadExtParams<T>());
  }

  __aicore__ inline void write(const LocalTensor<T>& src, uint64_t first, uint32_t count = 1,
                               uint32_t step = 1) const {
    const DataCopyExtParams copy(static_cast<uint16_t>(count), row_bytes(), 0, gap_bytes(step), 0);
    DataCopyPad(span(first, count, step), src, copy);
  }

 private:
  __aicore__ inline uint32_t row_bytes() const { return static_cast<uint32_t>(width_ * sizeof(T)); }

  __aicore__ inline uint32_t gap_bytes(uint32_t step) const {
    return static_cast<uint32_t>((step * stride_ - width_) * sizeof(T));
  }

  __aicore__ inline GlobalTensor<T> span(uint64_t first, uint32_t count, uint32_t step) const {
    GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(base_) + first * stride_,
                           (count - 1) * step * stride_ + width_);
    return tensor;
  }

  GM_ADDR base_ = nullptr;
  uint32_t width_ = 0;
  uint64_t stride_ = 0;
};

// `count` elements in a row, as one copy.
template <typename T>
__aicore__ inline void read_run(const LocalTensor<T>& dst, GM_ADDR base, uint64_t first,
                                uint32_t count) {
  GlobalRows<T>(base, count, count).shifted(first).read(dst, 0);
}

template <typename T>
__aicore__ inline void write_run(GM_ADDR base, const LocalTensor<T>& src, uint64_t first,
                                 uint32_t count) {
  GlobalRows<T>(base, count, count).shifted(first).write(src, 0);
}

// This core's share of `groups` times `group_rows` rows, such as the heads of all tokens. Shares
// start at multiples of `granule` rows, so that values of less than a block have one writer.
class RowShare {
 public:
  __aicore__ inline RowShare(uint32_t groups, uint32_t group_rows, uint32_t granule)
      : group_rows_(group_rows) {
    const uint64_t total = static_cast<uint64_t>(groups) * group_rows;
    const uint64_t granules = (total + granule - 1) / granule;
    const uint64_t core = static_cast<uint64_t>(GetBlockIdx());
    const uint64_t cores = static_cast<uint64_t>(GetBlockNum());
    first = granules * core / cores * granule;
    end_ = core + 1 == cores ? total : granules * (core + 1) / cores * granule;
  }

  // Moves on to the next batch: at most `most` rows, all of one group. False when there is none.
  __aicore__ inline bool advance(uint32_t most) {
    first += count;
    group = first / group_rows_;
    row_in_group = static_cast<uint32_t>(first % group_rows_);
    count = group_rows_ - row_in_group < most ? group_rows_ - row_in_group : most;
    if (end_ - first < count) {
      count = static_cast<uint32_t>(end_ - first);
    }
    return count > 0;
  }

  uint64_t first = 0;
  uint64_t group = 0;
  uint32_t row_in_group = 0;
  uint32_t count = 0;

 private:
  uint32_t group_rows_;
  uint64_t end_ = 0;
};

}  // namespace ascend_sfa
