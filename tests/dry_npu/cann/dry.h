// What the stand-ins for CANN's libraries share. Signatures follow the headers in torch_npu's wheel.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "access.h"

namespace dry {

// From acl/error_codes/rt_error_codes.h and aclnn's own codes.
constexpr int kNoContext = 107002;
constexpr int kCaptureDependency = 107024;
constexpr int kStreamCaptured = 107027;
constexpr int kBlockingInCapture = 107041;
constexpr int kInvalidArgument = 161002;
constexpr int kOutOfMemory = 207001;

using Lock = std::lock_guard<std::recursive_mutex>;
extern std::recursive_mutex mutex;

inline size_t capacity() { return size_t(atoi(getenv("DRY_NPU_MIB"))) << 20; }

intptr_t new_handle();

struct Graph {
  uint32_t id = new_handle();
  std::set<Access> accesses;
  std::vector<size_t> calls;
};

// report.cpp
int fail(int code, const std::string& why);
void trace(const std::string& line);
// Python's side is hooks.py. It must be called without the lock, since it takes the GIL.
int tell_python(const char* event, intptr_t first = 0, intptr_t second = 0, const char* text = "");
bool on_python_thread();

// streams.cpp
int enqueue(Stream stream, const std::string& work, const std::vector<Access>& accesses);
void forget_last_use(Stream stream);
int wait_on_host(const std::string& what);
void settle(Stream stream);
void begin_capture(Stream stream);
int end_capture(Stream stream);
bool is_captured(Stream stream);

// graphs.cpp
extern Graph* capturing;
// The graph that this thread's launches go into, rather than run.
Graph* recording();

// kernels.cpp
void count_call(size_t call);
bool same_kernel(size_t call, size_t other);
const std::string& description_of(const void* argument);

}  // namespace dry
