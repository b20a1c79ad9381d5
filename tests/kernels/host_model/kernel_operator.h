// Stands in for CANN's header of this name. What the kernels do not use is absent, so a kernel that
// starts to use it does not compile until it has been modelled.
#pragma once

#include "tensors.h"
#include "vector_instructions.h"

#define __global__
#define __vector__
#define __aicore__
#define __gm__
#define GM_ADDR __gm__ uint8_t*

// A C++ compiler cannot read <<<>>>.
#define ASCEND_SFA_LAUNCH(kernel, cores, stream, ...) \
  host_model::launch(cores, [&] { kernel(__VA_ARGS__); })

#define ASCEND_SFA_INTEGERS_WRAP(wrap) host_model::integers_wrap = wrap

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
