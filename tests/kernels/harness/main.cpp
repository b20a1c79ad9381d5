// Runs one kernel as a program, because ASan cannot be loaded into a running Python.
// Standard input: a Request and its four tensors. Standard output: the tensors afterwards.
#include <cstdio>
#include <cstdlib>

#include "entry.h"

namespace {

constexpr int kViolationStatus = 3;

void read_exactly(void* data, size_t bytes) {
  if (std::fread(data, 1, bytes, stdin) != bytes) std::abort();
}

}  // namespace

int main() {
  Request request;
  read_exactly(&request, sizeof request);
  for (int i = 0; i < 4; ++i) {
    // An allocation each, of the exact size, so that ASan guards both ends of every tensor.
    void* data = nullptr;
    if (posix_memalign(&data, ascend_sfa::kBlockBytes, request.tensor_bytes[i]) != 0) std::abort();
    request.tensors[i] = static_cast<uint8_t*>(data);
    read_exactly(data, request.tensor_bytes[i]);
  }

  host_model::Counts counts;
  if (const char* violation = run_kernel(&request, &counts)) {
    std::fputs(violation, stderr);
    return kViolationStatus;
  }
  for (int i = 0; i < 4; ++i) {
    std::fwrite(request.tensors[i], 1, request.tensor_bytes[i], stdout);
    std::free(request.tensors[i]);
  }
}
