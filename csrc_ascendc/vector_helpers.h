// Small pieces that the AscendC API leaves to its caller.
#pragma once

#include "kernel_operator.h"
#include "launch.h"

#ifdef ASCENDC_CPU_DEBUG
#include "cpu_debug_launch.h"  // gives <<<>>> its meaning on CANN's CPU model
#endif

namespace ascend_sfa {

using namespace AscendC;

// Values that share one scale: a whole indexer key, or a quarter of a latent.
constexpr uint32_t kTileWidth = 128;
constexpr uint32_t kLatentWidth = 512;
constexpr uint32_t kRopeWidth = 64;
constexpr uint32_t kMainRowBytes = 656;

// A vector instruction handles 256 bytes a repeat.
constexpr uint32_t kWordsPerRepeat = 64;
constexpr uint32_t kWordsPerBlock = kBlockBytes / sizeof(uint32_t);

// While the vector unit works on one buffer of a queue, a copy fills or drains the other.
constexpr uint8_t kQueueBuffers = 2;

__aicore__ inline uint32_t round_up(uint32_t value, uint32_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// Makes the second pipe that `event` names wait for all work issued so far on the first.
template <HardEvent event>
__aicore__ inline void synchronize(TPipe& pipe) {
  const int32_t id = static_cast<int32_t>(pipe.FetchEventID(event));
  SetFlag<event>(id);
  WaitFlag<event>(id);
}

// A2/A3 have bitwise instructions for 16-bit lanes only.
template <typename T>
__aicore__ inline LocalTensor<uint16_t> as_bits(const LocalTensor<T>& tensor) {
  return tensor.template ReinterpretCast<uint16_t>();
}

#ifndef ASCEND_SFA_INTEGERS_WRAP
#define ASCEND_SFA_INTEGERS_WRAP(wrap)
#endif

// Modulo 2^32. The vendor documents that only for the 950, so the host model refuses overflow
// everywhere else, and a kernel that calls these needs a probe that compares every bit.
__aicore__ inline void wrapping_muls(const LocalTensor<int32_t>& dst,
                                     const LocalTensor<int32_t>& src, int32_t factor,
                                         int32_t count) {
  ASCEND_SFA_INTEGERS_WRAP(true);
  Muls(dst, src, factor, count);
  ASCEND_SFA_INTEGERS_WRAP(false);
}

__aicore__ inline void wrapping_adds(const LocalTensor<int32_t>& dst,
                                     const LocalTensor<int32_t>& src, int32_t term, int32_t count) {
  ASCEND_SFA_INTEGERS_WRAP(true);
  Adds(dst, src, term, count);
  ASCEND_SFA_INTEGERS_WRAP(false);
}

// Copies a slice that starts at any element, where ordinary operands start on a block boundary.
template <typename T, uint32_t kMaxCount>
class SliceCopier {
 public:
  // A barrier must come between this and the first copy.
  __aicore__ inline void init(TPipe& pipe) {
    pipe.InitBuffer(offsets_buffer_, kMaxCount * sizeof(uint32_t));
    offsets_ = offsets_buffer_.Get<uint32_t>();
    const LocalTensor<int32_t> offsets = offsets_buffer_.Get<int32_t>();
    CreateVecIndex(offsets, 0, round_up(kMaxCount, kWordsPerBlock));
    PipeBarrier<PIPE_V>();
    Muls(offsets, offsets, static_cast<int32_t>(kElementBytes), kMaxCount);
  }

  // dst[0 : count] = src[first : first + count]
  __aicore__ inline void copy(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint32_t first,
                              uint32_t count) {
    Gather(dst, src, offsets_, first * kElementBytes, count);
  }

 private:
  static constexpr uint32_t kElementBytes = sizeof(T);

  TBuf<TPosition::VECCALC> offsets_buffer_;
  LocalTensor<uint32_t> offsets_;
};

}  // namespace ascend_sfa
