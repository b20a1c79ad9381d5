// How a kernel declares itself to the torch binding. docs/kernels.md has the syntax.
// Plain C++, so that both compilers read it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ascend_sfa {

// The unit of alignment in the Unified Buffer (UB), and of ownership in global memory.
constexpr uint32_t kBlockBytes = 32;

// Values of a `TENSOR_dtype` field, numbered as in c10::ScalarType.
constexpr int32_t kAbsent = -1, kUint8 = 0, kInt8 = 1, kInt16 = 2, kInt32 = 3, kInt64 = 4,
                  kFloat16 = 5, kFloat32 = 6, kBool = 11, kBfloat16 = 15;

constexpr uint32_t kMaxTensors = 16;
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

// The launch is written out as in the vendor's samples: in a plain function, with plain arguments.
#define ASCEND_SFA_POINTERS_1 call.tensors[0].data
#define ASCEND_SFA_POINTERS_2 ASCEND_SFA_POINTERS_1, call.tensors[1].data
#define ASCEND_SFA_POINTERS_3 ASCEND_SFA_POINTERS_2, call.tensors[2].data
#define ASCEND_SFA_POINTERS_4 ASCEND_SFA_POINTERS_3, call.tensors[3].data
#define ASCEND_SFA_POINTERS_5 ASCEND_SFA_POINTERS_4, call.tensors[4].data
#define ASCEND_SFA_POINTERS_6 ASCEND_SFA_POINTERS_5, call.tensors[5].data
#define ASCEND_SFA_POINTERS_7 ASCEND_SFA_POINTERS_6, call.tensors[6].data
#define ASCEND_SFA_POINTERS_8 ASCEND_SFA_POINTERS_7, call.tensors[7].data
#define ASCEND_SFA_POINTERS_9 ASCEND_SFA_POINTERS_8, call.tensors[8].data
#define ASCEND_SFA_POINTERS_10 ASCEND_SFA_POINTERS_9, call.tensors[9].data
#define ASCEND_SFA_POINTERS_11 ASCEND_SFA_POINTERS_10, call.tensors[10].data
#define ASCEND_SFA_POINTERS_12 ASCEND_SFA_POINTERS_11, call.tensors[11].data
#define ASCEND_SFA_POINTERS_13 ASCEND_SFA_POINTERS_12, call.tensors[12].data
#define ASCEND_SFA_POINTERS_14 ASCEND_SFA_POINTERS_13, call.tensors[13].data
#define ASCEND_SFA_POINTERS_15 ASCEND_SFA_POINTERS_14, call.tensors[14].data
#define ASCEND_SFA_POINTERS_16 ASCEND_SFA_POINTERS_15, call.tensors[15].data

// Makes `NAME_kernel` the operator torch.ops.ascend_sfa.NAME. It stands at global scope.
#define ASCEND_SFA_KERNEL(NAME, pointers, Sizes, declaration)                                    \
  static void launch_##NAME(const ascend_sfa::Launch& call, [[maybe_unused]] void* stream) {     \
    Sizes sizes;                                                                                 \
    static_assert(sizeof sizes <= sizeof call.sizes);                                            \
    static_assert(ascend_sfa::count_tensors(declaration) == pointers);                           \
    __builtin_memcpy(&sizes, call.sizes, sizeof sizes);                                          \
    ASCEND_SFA_LAUNCH(NAME##_kernel, call.cores, stream, ASCEND_SFA_POINTERS_##pointers, sizes); \
  }                                                                                              \
  [[maybe_unused]] static const bool NAME##_is_registered =                                      \
      ascend_sfa::register_kernel({#NAME, declaration, Sizes##Fields, launch_##NAME})
