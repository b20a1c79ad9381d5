// Errors, the trace, and calls into Python.
#include <unistd.h>

#include <atomic>
#include <cstdio>

#include "dry.h"

// Absent where a program other than Python has loaded this library.
extern "C" __attribute__((weak)) void* PyGILState_GetThisThreadState();

namespace dry {
namespace {
using Hook = int (*)(const char*, intptr_t, intptr_t, const char*);
Hook hook = nullptr;
thread_local std::string last_error;
}  // namespace

std::recursive_mutex mutex;

intptr_t new_handle() {
  static std::atomic<intptr_t> last{0x1000};
  return last += 16;
}

int fail(int code, const std::string& why) {
  last_error = "dry NPU: " + why;
  trace("error " + why.substr(0, why.find('\n')));
  return code;
}

void trace(const std::string& line) {
  const char* prefix = getenv("DRY_NPU_TRACE");
  if (!prefix) return;
  static std::string open_path;
  static FILE* file = nullptr;
  const Lock lock(mutex);
  const std::string path = prefix + ("." + std::to_string(getpid()));
  if (path != open_path) {
    if (file) fclose(file);
    file = fopen((open_path = path).c_str(), "a");
    if (!file) perror(path.c_str());
  }
  if (!file) return;
  fprintf(file, "%s %s\n", capturing ? "captured" : recording() ? "updated" : "eager", line.c_str());
  fflush(file);
}

int tell_python(const char* event, intptr_t first, intptr_t second, const char* text) {
  return hook(event, first, second, text);
}

bool on_python_thread() { return PyGILState_GetThisThreadState && PyGILState_GetThisThreadState(); }

extern "C" {
void dry_set_hook(Hook function) { hook = function; }
void dry_note(const char* text) { trace(std::string("note ") + text); }
int dry_fail(const char* why) { return fail(kInvalidArgument, why); }

const char* aclGetRecentErrMsg() {
  thread_local std::string handed_out;
  handed_out.clear();
  handed_out.swap(last_error);
  return handed_out.c_str();
}
}
}  // namespace dry
