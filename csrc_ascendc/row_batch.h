// Collects a core's tokens into batches and merges their copies.
#pragma once

#include "row_io.h"

namespace ascend_sfa {

// Up to kRows live tokens, which lie back to back in UB whatever gaps the input has. Consecutive
// slots are therefore one copy even where DCP puts other ranks' tokens between them.
template <uint32_t kRows>
class RowBatch {
 public:
  uint32_t slot_step = 1;  // between the slots that count as consecutive

  // Replaces the batch with the scanner's next tokens. False when there are none.
  template <typename Scanner>
  __aicore__ inline bool refill(Scanner& scanner) {
    found_ -= size_;
    for (uint32_t row = 0; row < found_; ++row) {
      tokens_[row] = tokens_[size_ + row];
      slots_[row] = slots_[size_ + row];
    }
    while (found_ <= kRows && scanner.next(tokens_[found_], slots_[found_])) {
      ++found_;
    }
    size_ = found_ <= kRows ? found_ : rows_before_unfinished_run();
    return size_ > 0;
  }

  __aicore__ inline uint32_t size() const { return size_; }

  __aicore__ inline uint64_t slot(uint32_t row) const { return slots_[row]; }

  // The number of rows, from `first` on, whose slots are consecutive.
  __aicore__ inline uint32_t run_length(uint32_t first) const {
    uint32_t end = first + 1;
    while (end < size_ && continues_run(end)) {
      ++end;
    }
    return end - first;
  }

  // Copies the batch's rows of a [tokens, width] input. Evenly spaced tokens take one copy.
  __aicore__ inline void load(const LocalTensor<uint16_t>& dst, const GlobalRows<uint16_t>& src,
                              uint32_t width) const {
    for (uint32_t first = 0, end = 0; first < size_; first = end) {
      end = first + 1;
      uint32_t step = end < size_ ? tokens_[end] - tokens_[first] : 1;
      if (step > kMaxTokenStep) {
        step = 1;
      }
      while (end < size_ && tokens_[end] - tokens_[end - 1] == step) {
        ++end;
      }
      src.read(dst[first * width], tokens_[first], end - first, step);
    }
  }

 private:
  // With rows up to 2^20 elements apart, this keeps a copy's stride within its 32 bits.
  static constexpr uint32_t kMaxTokenStep = 1024;

  __aicore__ inline bool continues_run(uint32_t row) const {
    return slots_[row] == slots_[row - 1] + slot_step;
  }

  // A run that overflows the batch waits for the next one. Cutting it here would leave every later
  // batch out of step with the slot groups, and double the copies.
  __aicore__ inline uint32_t rows_before_unfinished_run() const {
    uint32_t start = kRows;
    while (start > 0 && continues_run(start)) {
      --start;
    }
    return start > 0 ? start : kRows;
  }

  // One entry more than a batch, to see whether its last run goes on.
  uint32_t tokens_[kRows + 1];
  uint32_t slots_[kRows + 1];
  uint32_t found_ = 0;
  uint32_t size_ = 0;
};

}  // namespace ascend_sfa
