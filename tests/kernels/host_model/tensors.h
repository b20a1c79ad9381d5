// The vendor's tensors, buffers, queues, flags and copies. Signatures follow CANN 9.1.
#pragma once

#include "arithmetic.h"

enum pipe_t : uint8_t {
  PIPE_V = host_model::kVector,
  PIPE_MTE2 = host_model::kLoad,
  PIPE_MTE3 = host_model::kStore,
};

namespace AscendC {

using TPosition = host_model::Position;
using TEventID = int8_t;

template <typename T>
class LocalTensor {
 public:
  LocalTensor operator[](const uint32_t offset) const {
    return {{ref.buffer, ref.lease, ref.address + uint64_t{offset} * sizeof(T)}};
  }

  template <typename U>
  LocalTensor<U> ReinterpretCast() const {
    return {ref};
  }

  T GetValue(const uint32_t index) const {
    T value;
    host_model::read_scalar((*this)[index].ref, sizeof value, &value);
    return value;
  }

  template <typename S>
  void SetValue(const uint32_t index, const S value) const {
    const T stored = value;
    host_model::write_scalar((*this)[index].ref, sizeof stored, &stored);
  }

  host_model::UbRef ref;
};

template <typename T>
class GlobalTensor {
 public:
  void SetGlobalBuffer(T* buffer, uint64_t bufferSize) {
    ref.begin = ref.address = reinterpret_cast<uintptr_t>(buffer);
    ref.end = ref.address + bufferSize * sizeof(T);
  }

  GlobalTensor operator[](const uint64_t offset) const {
    return {{ref.address + offset * sizeof(T), ref.begin, ref.end}};
  }

  T GetValue(const uint64_t offset) const {
    T value;
    host_model::read_cached((*this)[offset].ref, sizeof value, &value);
    return value;
  }

  void SetValue(const uint64_t offset, T value) {
    host_model::write_cached((*this)[offset].ref, sizeof value, &value);
  }

  host_model::GmRef ref;
};

enum class CacheLine { ENTIRE_DATA_CACHE };
enum class DcciDst { CACHELINE_OUT };

template <typename T, CacheLine entireType, DcciDst dcciDst>
void DataCacheCleanAndInvalid(const GlobalTensor<T>&) {
  host_model::clean_data_cache();
}

template <TPosition pos>
class TBuf {
 public:
  template <typename T>
  LocalTensor<T> Get() {
    return {ref};
  }

  host_model::UbRef ref;
};

template <TPosition pos, int32_t depth>
class TQue {
  static_assert(pos != TPosition::VECCALC && depth > 0, "this kind of queue is not modelled");

 public:
  template <typename T>
  LocalTensor<T> AllocTensor() {
    return {host_model::alloc_tensor(index)};
  }

  template <typename T>
  bool EnQue(const LocalTensor<T>& tensor) {
    host_model::enqueue(index, tensor.ref);
    return true;
  }

  template <typename T>
  LocalTensor<T> DeQue() {
    return {host_model::dequeue(index)};
  }

  template <typename T>
  void FreeTensor(LocalTensor<T>& tensor) {
    host_model::free_tensor(index, tensor.ref);
  }

  int32_t index = -1;
};

enum class HardEvent : uint8_t {
  S_V = host_model::kScalar << 4 | host_model::kVector,
  S_MTE2 = host_model::kScalar << 4 | host_model::kLoad,
  S_MTE3 = host_model::kScalar << 4 | host_model::kStore,
  V_S = host_model::kVector << 4 | host_model::kScalar,
  V_MTE2 = host_model::kVector << 4 | host_model::kLoad,
  V_MTE3 = host_model::kVector << 4 | host_model::kStore,
  MTE2_S = host_model::kLoad << 4 | host_model::kScalar,
  MTE2_V = host_model::kLoad << 4 | host_model::kVector,
  MTE2_MTE3 = host_model::kLoad << 4 | host_model::kStore,
  MTE3_S = host_model::kStore << 4 | host_model::kScalar,
  MTE3_V = host_model::kStore << 4 | host_model::kVector,
  MTE3_MTE2 = host_model::kStore << 4 | host_model::kLoad,
};

namespace detail {
constexpr host_model::Pipe source(HardEvent event) { return host_model::Pipe(uint8_t(event) >> 4); }
constexpr host_model::Pipe target(HardEvent event) { return host_model::Pipe(uint8_t(event) & 15); }
}  // namespace detail

class TPipe {
 public:
  template <TPosition pos, int32_t depth>
  bool InitBuffer(TQue<pos, depth>& que, uint8_t num, uint32_t len) {
    que.index = host_model::init_queue(pos, depth, num, len);
    return true;
  }

  template <TPosition pos>
  bool InitBuffer(TBuf<pos>& buf, uint32_t len) {
    buf.ref = host_model::init_buffer(pos, len);
    return true;
  }

  TEventID FetchEventID(HardEvent evt) {
    return TEventID(host_model::unused_event_id(detail::source(evt), detail::target(evt)));
  }
};

template <HardEvent event>
void SetFlag(int32_t eventID) {
  host_model::set_flag(detail::source(event), detail::target(event), eventID);
}

template <HardEvent event>
void WaitFlag(int32_t eventID) {
  host_model::wait_flag(detail::source(event), detail::target(event), eventID);
}

template <pipe_t pipe>
void PipeBarrier(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  host_model::written_barrier(host_model::Pipe(pipe), file, line);
}

struct DataCopyExtParams {
  DataCopyExtParams(uint16_t count, uint32_t len, uint32_t src_stride, uint32_t dst_stride,
                    uint32_t /*reserved*/)
      : blockCount(count), blockLen(len), srcStride(src_stride), dstStride(dst_stride) {}

  uint16_t blockCount;
  uint32_t blockLen;
  uint32_t srcStride;
  uint32_t dstStride;
};

// The default leaves the rest of the last block undefined.
template <typename T>
struct DataCopyPadExtParams {
  DataCopyPadExtParams() {}
  DataCopyPadExtParams(bool is_pad, uint8_t left, uint8_t right, T value)
      : isPad(is_pad), leftPadding(left), rightPadding(right), paddingValue(value) {}

  bool isPad = false;
  uint8_t leftPadding = 0, rightPadding = 0;
  T paddingValue = {};
};

template <typename T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
                 const DataCopyExtParams& params, const DataCopyPadExtParams<T>& padding) {
  constexpr uint32_t size = sizeof(T);
  if constexpr (size == 8) {
    if (padding.paddingValue != 0) host_model::fail("64-bit padding must be 0");
  }
  host_model::copy_in(dst.ref, src.ref,
                      {size, params.blockCount, params.blockLen, params.srcStride, params.dstStride,
                       padding.leftPadding * size, padding.rightPadding * size,
                       padding.isPad ? &padding.paddingValue : nullptr});
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src,
                 const DataCopyExtParams& params) {
  host_model::copy_out(
      dst.ref, src.ref,
      {sizeof(T), params.blockCount, params.blockLen, params.dstStride, params.srcStride});
}

}  // namespace AscendC
