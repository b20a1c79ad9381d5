// The C interface through which Python and the sanitised program run a kernel.
#pragma once

#include "launch.h"
#include "machine.h"

// A launch's tensors as ranges of global memory.
struct Request {
  ascend_sfa::Launch launch;
  uint64_t span_bytes[ascend_sfa::kMaxTensors];
  uint8_t is_output[ascend_sfa::kMaxTensors];
};

// Returns null, or the message of the rule that the kernel broke.
extern "C" const char* run_kernel(const ascend_sfa::Kernel* kernel, const Request* request,
                                  host_model::Counts* counts);

// Makes the request's tensors the whole of global memory.
void declare_tensors(const Request& request);
