// Makes each declared kernel an operator of torch.ops.ascend_sfa.
#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>
#include <acl/acl_rt.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>
#include <torch_npu/csrc/framework/OpCommand.h>

#include "declaration.h"

namespace ascend_sfa {
namespace {

static_assert(kInt32 == int(at::kInt) && kFloat16 == int(at::kHalf) && kBool == int(at::kBool) &&
              kBfloat16 == int(at::kBFloat16));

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

TensorView view_of(const at::Tensor& tensor) {
  TensorView view{tensor.is_meta() ? nullptr : static_cast<uint8_t*>(tensor.data_ptr()),
                  static_cast<int32_t>(tensor.scalar_type()), static_cast<uint32_t>(tensor.dim()),
                  {}, {}};
  std::copy_n(tensor.sizes().begin(), std::min(view.rank, kMaxRank), view.shape);
  std::copy_n(tensor.strides().begin(), std::min(view.rank, kMaxRank), view.strides);
  return view;
}

class Operator final : public c10::OperatorKernel {
 public:
  Operator(const Kernel& kernel, bool launches) : declaration_(kernel), launches_(launches) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet,
                  torch::jit::Stack* stack) {
    const auto& parameters = handle.schema().arguments();
    const std::vector<c10::IValue> given = torch::jit::pop(*stack, parameters.size());
    std::vector<Argument> arguments(given.size(), {{nullptr, kAbsent, 0, {}, {}}, 0, 0});
    std::optional<c10::Device> device;
    for (size_t i = 0; i < given.size(); ++i) {
      if (given[i].isTensor()) {
        const at::Tensor& tensor = given[i].toTensor();
        // Symbolic sizes are checked when the traced call runs.
        if (tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) return;
        device = device.value_or(tensor.device());
        TORCH_CHECK(tensor.device() == *device, parameters[i].name(), " must be on ", *device,
                    ", not ", tensor.device());
        arguments[i].tensor = view_of(tensor);
      } else if (given[i].isDouble()) {
        arguments[i].real = given[i].toDouble();
      } else if (!given[i].isNone()) {
        arguments[i].integer = given[i].isBool() ? given[i].toBool() : given[i].toInt();
      }
    }
    const Launch launch = checked(arguments);
    if (launches_ && launch.cores > 0) enqueue(launch, device.value());
  }

 private:
  Launch checked(const std::vector<Argument>& arguments) const {
    try {
      return declaration_.prepare(arguments.data(), UINT32_MAX);
    } catch (const std::invalid_argument& error) {
      TORCH_CHECK(false, error.what());
    }
  }

  // torch_npu hands operators to a second thread, which launches them. A kernel launched from this
  // thread would overtake the operators that produce its inputs, so it joins the same queue.
  // Nothing here allocates, waits or reads device memory, so a graph can capture the call.
  void enqueue(Launch launch, c10::Device device) const {
    const c10::DeviceGuard guard(device);
    const c10_npu::NPUStream npu_stream = c10_npu::getCurrentNPUStream();
    launch.cores = std::min(launch.cores, vector_core_count(npu_stream.device_index()));
    const aclrtStream stream = npu_stream.stream(/*need_empty=*/false);
    // Addresses are enough to hold, because the allocator reuses memory in stream order.
    const auto run = declaration_.kernel.launch;
    at_npu::native::OpCommand::RunOpApi(launch.name, [=]() -> int {
      run(launch, stream);
      return 0;
    });
  }

  const Declaration declaration_;
  const bool launches_;
};

}  // namespace

bool register_kernel(const Kernel& kernel) {
  static torch::Library library(torch::Library::FRAGMENT, "ascend_sfa", std::nullopt, __FILE__,
                                __LINE__);
  library.def((kernel.name + Declaration(kernel).schema).c_str());
  for (const auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::Meta}) {
    auto call = std::make_unique<Operator>(kernel, key != c10::DispatchKey::Meta);
    library.impl(kernel.name,
                 torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(call))));
  }
  return true;
}

}  // namespace ascend_sfa
