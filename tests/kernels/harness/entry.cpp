#include "entry.h"

using host_model::Role;

const char* run_kernel(const Request* request, host_model::Counts* counts) {
  static constexpr Role kIndexerRoles[] = {Role::kInput, Role::kSlots, Role::kCache, Role::kCache};
  static constexpr Role kMainRoles[] = {Role::kInput, Role::kInput, Role::kSlots, Role::kCache};
  static host_model::Violation last_violation;

  const auto& [is_main, cores, shape, tensors, tensor_bytes] = *request;
  host_model::reset_global_memory();
  for (int i = 0; i < 4; ++i) {
    host_model::declare_tensor((is_main ? kMainRoles : kIndexerRoles)[i], tensors[i], tensor_bytes[i]);
  }
  const auto launch = is_main ? ascend_sfa::launch_write_main_c8 : ascend_sfa::launch_write_indexer_c8;
  try {
    launch(cores, nullptr, tensors[0], tensors[1], tensors[2], tensors[3], shape);
  } catch (const host_model::Violation& violation) {
    last_violation = violation;
    return last_violation.message;
  }
  *counts = host_model::counts;
  return nullptr;
}
