// How a kernel declares itself to the torch binding. docs/kernels.md has the syntax.
// Plain C++, so that both compilers read it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace ascend_sfa {

// The unit of alignment in the Unified Buffer (UB), and of ownership in global memory.
constexpr uint32_t kBlockBytes = 32;

// Values of a `TENSOR_dtype` field, numbered as in c10::ScalarType.
constexpr int32_t kAbsent = -1, kUint8 = 0, kInt8 = 1, kInt16 = 2, kInt32 = 3, kInt64 = 4,
                  kFloat16 = 5, kFloat32 = 6, kBool = 11, kBfloat16 = 15;

constexpr uint32_t kMaxTensors = 32;
constexpr uint32_t kMaxRank = 4;

struct TensorView {
  uint8_t* data;
  int32_t dtype;
  uint32_t rank;
  int64_t shape[kMaxRank];
  int64_t strides[kMaxRank];
};

// One call, checked and ready to queue.
struct Launch {
  const char* name;
  uint32_t cores;
  uint32_t tensor_count;
  TensorView tensors[kMaxTensors];
  alignas(8) uint8_t sizes[256];  // the kernel's ASCEND_SFA_SIZES struct
};

struct Kernel {
  const char* name;
  const char* declaration;
  const char* size_fields;
  void (*launch)(const Launch& launch, void* stream);
};

// Runs as the library is loaded.
bool register_kernel(const Kernel& kernel);

constexpr size_t count_tensors(const char* declaration) {
  size_t count = 0;
  for (; *declaration != 0; ++declaration) {
    count += *declaration == '[';
  }
  return count;
}

}  // namespace ascend_sfa

// The struct that a kernel takes after its pointers. The binding fills each field by its name.
#define ASCEND_SFA_SIZES(Sizes, ...) \
  struct Sizes {                     \
    __VA_ARGS__                      \
  };                                 \
  [[maybe_unused]] constexpr char Sizes##Fields[] = #__VA_ARGS__

#ifndef ASCEND_SFA_LAUNCH
#define ASCEND_SFA_LAUNCH(kernel, cores, stream, ...) kernel<<<cores, 0, stream>>>(__VA_ARGS__)
#endif

// Makes `NAME_kernel` the operator torch.ops.ascend_sfa.NAME. It stands at global scope.
#define ASCEND_SFA_KERNEL(NAME, Sizes, declaration)                                          \
  template <size_t... index>                                                                 \
  static void launch_##NAME(const ascend_sfa::Launch& call, [[maybe_unused]] void* stream,   \
                            std::index_sequence<index...>) {                                 \
    Sizes sizes;                                                                             \
    static_assert(sizeof sizes <= sizeof call.sizes);                                        \
    __builtin_memcpy(&sizes, call.sizes, sizeof sizes);                                      \
    ASCEND_SFA_LAUNCH(NAME##_kernel, call.cores, stream, call.tensors[index].data..., sizes); \
  }                                                                                          \
  static void launch_##NAME(const ascend_sfa::Launch& call, void* stream) {                  \
    launch_##NAME(call, stream,                                                              \
                  std::make_index_sequence<ascend_sfa::count_tensors(declaration)>());       \
  }                                                                                          \
  [[maybe_unused]] static const bool NAME##_is_registered =                                  \
      ascend_sfa::register_kernel({#NAME, declaration, Sizes##Fields, launch_##NAME})
