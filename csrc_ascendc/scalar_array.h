// Global memory, read and written one integer at a time. For kernels that run on a single core.
#pragma once

#include "vector_helpers.h"

namespace ascend_sfa {

template <typename T>
class ScalarArray {
 public:
  __aicore__ inline ScalarArray(GM_ADDR address, uint64_t size) {
    tensor_.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address), size);
  }

  __aicore__ inline T operator[](uint64_t index) const { return tensor_.GetValue(index); }

  __aicore__ inline void set(uint64_t index, int64_t value) {
    tensor_.SetValue(index, static_cast<T>(value));
  }

  __aicore__ inline void add(uint64_t index, int64_t amount) { set(index, (*this)[index] + amount); }

  __aicore__ inline void fill(uint64_t first, uint64_t end, int64_t value) {
    for (uint64_t index = first; index < end; ++index) set(index, value);
  }

  // Scalar accesses go through the core's own cache. A kernel calls this first, to drop what an
  // earlier kernel has left there, and last, to write its results back. It covers every array.
  __aicore__ inline void flush_cache() const {
    AscendC::DataCacheCleanAndInvalid<T, AscendC::CacheLine::ENTIRE_DATA_CACHE,
                                      AscendC::DcciDst::CACHELINE_OUT>(tensor_);
  }

 private:
  AscendC::GlobalTensor<T> tensor_;
};

using Ints = ScalarArray<int32_t>;
using Longs = ScalarArray<int64_t>;

__aicore__ inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// The elements from the first to the last of `rows` rows that start `stride` apart.
__aicore__ inline uint64_t span(uint64_t rows, uint64_t stride, uint64_t width) {
  return rows == 0 ? 0 : (rows - 1) * stride + width;
}

}  // namespace ascend_sfa
