// Runs one kernel as a program, because ASan cannot be loaded into a running Python.
// Argument: the kernel's name. Standard input: a Request and its tensors' spans.
// Standard output: the counts, and the outputs' spans afterwards.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "entry.h"

namespace {

constexpr int kViolationStatus = 3;

ascend_sfa::Kernel kernels[32];
size_t kernel_count = 0;

void read_exactly(void* data, size_t bytes) {
  if (std::fread(data, 1, bytes, stdin) != bytes) std::abort();
}

}  // namespace

bool ascend_sfa::register_kernel(const Kernel& kernel) {
  return kernels[kernel_count++] = kernel, true;
}

int main(int, char** arguments) {
  const ascend_sfa::Kernel* kernel = kernels;
  while (std::strcmp(kernel->name, arguments[1]) != 0) ++kernel;
  Request request;
  read_exactly(&request, sizeof request);
  for (uint32_t i = 0; i < request.launch.tensor_count; ++i) {
    uint8_t*& data = request.launch.tensors[i].data;
    if (data == nullptr) continue;
    // An allocation each, so that ASan guards every tensor, at the same place within a block.
    const size_t lead = reinterpret_cast<uintptr_t>(data) % ascend_sfa::kBlockBytes;
    void* memory = nullptr;
    if (posix_memalign(&memory, ascend_sfa::kBlockBytes, lead + request.span_bytes[i])) {
      std::abort();
    }
    data = static_cast<uint8_t*>(memory) + lead;
    read_exactly(data, request.span_bytes[i]);
  }

  host_model::Counts counts;
  if (const char* violation = run_kernel(kernel, &request, &counts)) {
    std::fputs(violation, stderr);
    return kViolationStatus;
  }
  std::fwrite(&counts, sizeof counts, 1, stdout);
  for (uint32_t i = 0; i < request.launch.tensor_count; ++i) {
    if (request.is_output[i] && request.span_bytes[i] > 0) {
      std::fwrite(request.launch.tensors[i].data, 1, request.span_bytes[i], stdout);
    }
  }
}
