// Runs a kernel on each core in turn and checks what it leaves behind.
#include <algorithm>
#include <cstdarg>
#include <cstdio>

#include "machine.h"

namespace host_model {

Counts counts;

namespace {
uint32_t running_core = 0;
uint32_t launched_cores = 0;
}  // namespace

uint32_t core_index() { return running_core; }

uint32_t core_count() { return launched_cores; }

void fail(const char* format, ...) {
  Violation violation;
  const int prefix = std::snprintf(violation.message, sizeof violation.message, "core %u, %s: ",
                                   running_core, current.name);
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(violation.message + prefix, sizeof violation.message - prefix, format, arguments);
  va_end(arguments);
  throw violation;
}

void run_on_cores(uint32_t cores, void (*kernel)(void*), void* arguments) {
  counts = {};
  integers_wrap = false;
  launched_cores = cores;
  running_core = 0;
  current.name = "launch";
  if (cores == 0) fail("a launch needs at least one core");

  for (; running_core < cores; ++running_core) {
    reset_pipes();
    reset_buffers();
    reset_unified_buffer();
    const uint64_t bytes_before = counts.output_bytes;

    kernel(arguments);

    current.name = "end of kernel";
    drain_queues();
    check_no_flag_is_left();
    check_data_cache_is_clean();
    const uint64_t bytes = counts.output_bytes - bytes_before;
    counts.writing_cores += bytes > 0;
    const auto raise = [](uint64_t& most, uint64_t value) { most = std::max(most, value); };
    raise(counts.busiest_core_output_bytes, bytes);
    raise(counts.busiest_core_scalar_accesses, issued(kScalar));
    raise(counts.busiest_core_instructions,
          issued(kScalar) + issued(kVector) + issued(kLoad) + issued(kStore));
  }
}

}  // namespace host_model
