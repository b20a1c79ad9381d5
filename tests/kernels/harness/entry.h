// The C interface through which Python and the sanitised program run a kernel.
#pragma once

#include "launch.h"
#include "machine.h"

struct Request {
  uint32_t is_main;  // otherwise the indexer kernel
  uint32_t cores;
  ascend_sfa::WriteShape shape;
  uint8_t* tensors[4];  // in the operator's order
  uint64_t tensor_bytes[4];
};

// Returns null, or the message of the rule that the kernel broke.
extern "C" const char* run_kernel(const Request* request, host_model::Counts* counts);

// Makes the request's tensors the whole of global memory.
void declare_tensors(const Request& request);
