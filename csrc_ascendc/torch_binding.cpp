// Registers the kernels as torch.ops.ascend_sfa.*.
#include <ATen/core/Tensor.h>
#include <acl/acl_rt.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>
#include <torch_npu/csrc/framework/OpCommand.h>

#include <algorithm>
#include <array>
#include <limits>

#include "launch.h"

namespace ascend_sfa {
namespace {

// Sizes are symbolic so that the Meta functions also serve torch.compile's dynamic shapes.
void check_tensor(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape,
                  at::ArrayRef<at::ScalarType> dtypes, c10::Device device) {
  TORCH_CHECK(tensor.sym_sizes() == shape, name, " must have shape ", shape, ", not ",
              tensor.sym_sizes());
  TORCH_CHECK(std::find(dtypes.begin(), dtypes.end(), tensor.scalar_type()) != dtypes.end(), name,
              " must have a dtype in ", dtypes, ", not ", tensor.scalar_type());
  TORCH_CHECK(tensor.is_contiguous(), name, " must be contiguous");
  TORCH_CHECK(tensor.device() == device, name, " must be on ", device, ", not ", tensor.device());
}

c10::SymInt row_count(const char* name, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.dim() == 2, name, " must have 2 dimensions, not ", tensor.dim());
  return tensor.sym_size(0);
}

void check_indexer_arguments(const at::Tensor& key, const at::Tensor& slots, at::Tensor& key_cache,
                             at::Tensor& scale_cache) {
  const c10::SymInt tokens = row_count("key", key);
  const c10::SymInt capacity = row_count("key_cache", key_cache);
  check_tensor("key", key, {tokens, kTileWidth}, {at::kBFloat16, at::kHalf}, key.device());
  check_tensor("slots", slots, {tokens}, {at::kInt, at::kLong}, key.device());
  check_tensor("key_cache", key_cache, {capacity, kTileWidth}, {at::kChar}, key.device());
  check_tensor("scale_cache", scale_cache, {capacity}, {at::kHalf}, key.device());
}

void check_main_arguments(const at::Tensor& latent, const at::Tensor& rope, const at::Tensor& slots,
                          at::Tensor& cache) {
  const c10::SymInt tokens = row_count("latent", latent);
  const c10::SymInt capacity = row_count("cache", cache);
  check_tensor("latent", latent, {tokens, kLatentWidth}, {at::kBFloat16, at::kHalf},
               latent.device());
  check_tensor("rope", rope, {tokens, kRopeWidth}, {latent.scalar_type()}, latent.device());
  check_tensor("slots", slots, {tokens}, {at::kInt, at::kLong}, latent.device());
  check_tensor("cache", cache, {capacity, kMainRowBytes}, {at::kChar}, latent.device());
}

uint8_t* address(const at::Tensor& tensor) { return static_cast<uint8_t*>(tensor.data_ptr()); }

// The kernels give every 32-byte block one writer by counting from the start of the cache.
uint8_t* cache_address(const char* name, const at::Tensor& cache) {
  TORCH_CHECK(reinterpret_cast<uintptr_t>(cache.data_ptr()) % kBlockBytes == 0, name,
              " must start on a 32-byte boundary");
  return address(cache);
}

WriteShape write_shape(const at::Tensor& values, const at::Tensor& slots, const at::Tensor& cache) {
  constexpr int64_t kMaxRows = std::numeric_limits<int32_t>::max();
  TORCH_CHECK(values.size(0) <= kMaxRows && cache.size(0) <= kMaxRows,
              "the kernels count tokens and slots in 31 bits");
  return {static_cast<uint32_t>(values.size(0)), static_cast<uint32_t>(cache.size(0)),
          slots.scalar_type() == at::kLong ? 2u : 1u, values.scalar_type() == at::kBFloat16};
}

// Asked once: the library is built for one architecture, and a host's cards are alike.
uint32_t vector_core_count(c10::DeviceIndex device) {
  static const uint32_t count = [device] {
    int64_t cores = 0;
    const aclError status = aclrtGetDeviceInfo(device, ACL_DEV_ATTR_VECTOR_CORE_NUM, &cores);
    TORCH_CHECK(status == ACL_SUCCESS && cores > 0,
                "could not read the number of vector cores, ACL error ", status);
    return static_cast<uint32_t>(cores);
  }();
  return count;
}

using Launcher = void (*)(uint32_t, void*, uint8_t*, uint8_t*, uint8_t*, uint8_t*, WriteShape);

// torch_npu hands operators to a second thread, which launches them. A kernel launched from this
// thread would overtake the operators that produce its inputs, so it joins the same queue.
// Nothing here allocates, waits or reads device memory, so a graph can capture the call.
void enqueue(const char* name, Launcher launch, c10::Device device, std::array<uint8_t*, 4> tensors,
             WriteShape shape) {
  if (shape.num_tokens == 0) {
    return;
  }
  const c10::DeviceGuard guard(device);
  const c10_npu::NPUStream npu_stream = c10_npu::getCurrentNPUStream();
  const uint32_t cores = std::min(vector_core_count(npu_stream.device_index()), shape.num_tokens);
  const aclrtStream stream = npu_stream.stream(/*need_empty=*/false);
  // Addresses are enough to hold, because the allocator reuses memory in stream order.
  at_npu::native::OpCommand::RunOpApi(name, [=]() -> int {
    launch(cores, stream, tensors[0], tensors[1], tensors[2], tensors[3], shape);
    return 0;
  });
}

void write_indexer_c8(const at::Tensor& key, const at::Tensor& slots, at::Tensor& key_cache,
                      at::Tensor& scale_cache) {
  check_indexer_arguments(key, slots, key_cache, scale_cache);
  enqueue("write_indexer_c8", launch_write_indexer_c8, key.device(),
          {address(key), address(slots), cache_address("key_cache", key_cache),
           cache_address("scale_cache", scale_cache)},
          write_shape(key, slots, key_cache));
}

void write_main_c8(const at::Tensor& latent, const at::Tensor& rope, const at::Tensor& slots,
                   at::Tensor& cache) {
  check_main_arguments(latent, rope, slots, cache);
  enqueue("write_main_c8", launch_write_main_c8, latent.device(),
          {address(latent), address(rope), address(slots), cache_address("cache", cache)},
          write_shape(latent, slots, cache));
}

}  // namespace

TORCH_LIBRARY(ascend_sfa, library) {
  library.def(
      "write_indexer_c8(Tensor key, Tensor slots, Tensor(a!) key_cache, Tensor(b!) scale_cache)"
      " -> ()");
  library.def("write_main_c8(Tensor latent, Tensor rope, Tensor slots, Tensor(a!) cache) -> ()");
}

TORCH_LIBRARY_IMPL(ascend_sfa, PrivateUse1, library) {
  library.impl("write_indexer_c8", &write_indexer_c8);
  library.impl("write_main_c8", &write_main_c8);
}

TORCH_LIBRARY_IMPL(ascend_sfa, Meta, library) {
  library.impl("write_indexer_c8", &check_indexer_arguments);
  library.impl("write_main_c8", &check_main_arguments);
}

}  // namespace ascend_sfa
