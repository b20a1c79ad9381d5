// Defines, under torch_npu's own headers, the few functions of it that the binding calls.
// Tasks wait in a queue, as they do in torch_npu, until the test drains it.
#include <acl/acl_rt.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>
#include <torch_npu/csrc/framework/OpCommand.h>

#include <cstdio>
#include <utility>
#include <vector>

#include "entry.h"

namespace {
std::vector<std::function<int()>> task_queue;
}

aclError aclrtGetDeviceInfo(uint32_t, aclrtDevAttr attribute, int64_t* value) {
  *value = 40;
  return attribute == ACL_DEV_ATTR_VECTOR_CORE_NUM ? ACL_SUCCESS : ACL_ERROR_INVALID_PARAM;
}

c10_npu::NPUStream c10_npu::getCurrentNPUStream(c10::DeviceIndex) {
  const c10::Device device(c10::DeviceType::PrivateUse1, 0);
  return NPUStream(NPUStream::UNCHECKED, c10::Stream(c10::Stream::DEFAULT, device));
}

aclrtStream c10_npu::NPUStream::stream(const bool need_empty) const {
  TORCH_CHECK(!need_empty, "the binding stalls the host until the task queue is empty");
  return nullptr;
}

void at_npu::native::OpCommand::RunOpApi(const std::string&, PROC_FUNC task, bool sync) {
  TORCH_CHECK(!sync, "a graph cannot capture a synchronous launch");
  task_queue.push_back(std::move(task));
}

// Runs the queued tasks with `request`'s tensors as global memory. Returns how many succeeded.
extern "C" int drain_task_queue(const Request* request, uint32_t* cores) {
  int succeeded = 0;
  for (const auto& task : std::exchange(task_queue, {})) {
    declare_tensors(*request);
    try {
      succeeded += task() == 0;
    } catch (const host_model::Violation& violation) {
      std::fputs(violation.message, stderr);
    }
    *cores = host_model::core_count();
  }
  return succeeded;
}
