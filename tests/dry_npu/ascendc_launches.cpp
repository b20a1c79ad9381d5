// What the real binding calls in place of the compiled AscendC kernels: a launch like an aclnn
// kernel's, with its operands. The shadow then runs the kernel's source on the host model.
#include <cstdarg>
#include <cstring>
#include <stdexcept>
#include <string>

#include "launch.h"

extern "C" {
const char* aclGetRecentErrMsg();
void* aclCreateTensor(const int64_t* shape, uint64_t rank, int dtype, const int64_t* strides, int64_t offset, int format,
                      const int64_t* storage_shape, uint64_t storage_rank, void* data);
int aclDestroyTensor(void* tensor);
int dry_plan(const char* kernel, intptr_t first, va_list rest);
int dry_launch(void* workspace, uint64_t workspace_bytes, void* executor, void* stream);
}

namespace {
using namespace ascend_sfa;

int acl_dtype(int32_t dtype) {
  switch (dtype) {
    case kFloat32: return 0;
    case kFloat16: return 1;
    case kInt8: return 2;
    case kInt32: return 3;
    case kUint8: return 4;
    case kInt16: return 6;
    case kInt64: return 9;
    case kBool: return 12;
    default: return 27;
  }
}

int plan(const char* kernel, void* first, ...) {
  va_list rest;
  va_start(rest, first);
  const int error = dry_plan(kernel, intptr_t(first), rest);
  va_end(rest);
  return error;
}

template <size_t... index>
void launch_with(const Launch& call, void* stream, std::index_sequence<index...>) {
  void* tensors[kMaxTensors] = {};
  for (uint32_t i = 0; i < call.tensor_count; ++i) {
    const auto& [data, dtype, rank, shape, strides] = call.tensors[i];
    if (dtype != kAbsent) tensors[i] = aclCreateTensor(shape, rank, acl_dtype(dtype), strides, 0, 2, shape, rank, data);
  }
  uint64_t workspace_bytes = 0;
  void* executor = nullptr;
  const std::string name = std::string("ascendc:") + call.name;
  const bool failed = plan(name.c_str(), tensors[index]..., &workspace_bytes, &executor) ||
                      dry_launch(nullptr, 0, executor, stream);
  for (void* tensor : tensors) {
    if (tensor) aclDestroyTensor(tensor);
  }
  if (failed) throw std::runtime_error(aclGetRecentErrMsg());
}

void launch(const Launch& call, void* stream) { launch_with(call, stream, std::make_index_sequence<kMaxTensors>()); }
}  // namespace

// Declarations come at run time, so a new kernel does not rebuild the binding.
extern "C" void dry_declare_kernel(const char* name, const char* declaration) {
  register_kernel({strdup(name), strdup(declaration), "", launch});
}
