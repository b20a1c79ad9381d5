// Stands in for CANN's header of this name. What the kernels do not use is absent, so a kernel that
// starts to use it does not compile until it has been modelled.
#pragma once

#include "tensors.h"
#include "vector_instructions.h"

// Not CANN's ASCENDC_CPU_DEBUG, under which its compiler still reads <<<>>>.
#define ASCEND_SFA_HOST_MODEL 1

#define __global__
#define __vector__
#define __aicore__
#define __gm__
#define GM_ADDR __gm__ uint8_t*

#define HOST_MODEL_LAUNCH(kernel, cores, ...) \
  host_model::launch(cores, [&] { kernel(__VA_ARGS__); })

namespace host_model {

template <typename Call>
void launch(uint32_t cores, Call call) {
  run_on_cores(cores, [](void* erased) { (*static_cast<Call*>(erased))(); }, &call);
}

}  // namespace host_model

namespace AscendC {

inline int64_t GetBlockIdx() { return host_model::core_index(); }
inline int64_t GetBlockNum() { return host_model::core_count(); }

}  // namespace AscendC
