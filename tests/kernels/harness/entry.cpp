#include "entry.h"

using host_model::Role;

void declare_tensors(const Request& request) {
  static constexpr Role kIndexerRoles[] = {Role::kInput, Role::kSlots, Role::kCache, Role::kCache};
  static constexpr Role kMainRoles[] = {Role::kInput, Role::kInput, Role::kSlots, Role::kCache};
  const Role* roles = request.is_main ? kMainRoles : kIndexerRoles;
  host_model::reset_global_memory();
  for (int i = 0; i < 4; ++i) {
    host_model::declare_tensor(roles[i], request.tensors[i], request.tensor_bytes[i]);
  }
}

const char* run_kernel(const Request* request, host_model::Counts* counts) {
  static host_model::Violation last_violation;
  const auto launch =
      request->is_main ? ascend_sfa::launch_write_main_c8 : ascend_sfa::launch_write_indexer_c8;
  const auto& tensors = request->tensors;
  declare_tensors(*request);
  try {
    launch(request->cores, nullptr, tensors[0], tensors[1], tensors[2], tensors[3], request->shape);
  } catch (const host_model::Violation& violation) {
    last_violation = violation;
    return last_violation.message;
  }
  *counts = host_model::counts;
  return nullptr;
}
