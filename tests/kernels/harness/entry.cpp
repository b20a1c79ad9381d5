#include "entry.h"

void declare_tensors(const Request& request) {
  host_model::reset_global_memory();
  for (uint32_t i = 0; i < request.launch.tensor_count; ++i) {
    host_model::declare_tensor(request.launch.tensors[i].data, request.span_bytes[i],
                               request.is_output[i]);
  }
}

const char* run_kernel(const ascend_sfa::Kernel* kernel, const Request* request,
                       host_model::Counts* counts) {
  static host_model::Violation last_violation;
  declare_tensors(*request);
  try {
    kernel->launch(request->launch, nullptr);
  } catch (const host_model::Violation& violation) {
    last_violation = violation;
    return last_violation.message;
  }
  *counts = host_model::counts;
  return nullptr;
}
