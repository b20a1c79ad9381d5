// Kernel launches. They compute nothing: each is described, judged, counted and ordered.
#include <algorithm>
#include <cstdarg>
#include <cstring>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "dry.h"

namespace dry {
namespace {
// A tensor, a scalar or a list, described in the JSON that judge.py reads.
struct Argument {
  std::string json;
  std::vector<Access> memory;
  std::vector<Argument*> members;
  std::string located;  // its tensors with their addresses, for details.py
};

struct Call {
  std::string kernel, label;
  uint64_t count = 0;
  bool accepted = false;
};

struct Executor {
  size_t call;
  std::vector<Access> memory;
  std::string located;
};

std::unordered_set<Argument*> arguments;
std::unordered_map<std::string, size_t> call_numbers;
std::vector<Call> calls;
thread_local std::string undescribed;

// By aclDataType. Types of less than a byte count as one.
constexpr size_t element_bytes(int dtype) {
  switch (dtype) {
    case 1: case 6: case 7: case 27: return 2;
    case 0: case 3: case 8: case 33: return 4;
    case 9: case 10: case 11: case 16: return 8;
    case 17: return 16;
    default: return 1;
  }
}

std::string json_list(const int64_t* values, uint64_t count) {
  std::string text = "[";
  for (uint64_t i = 0; i < count; ++i) text += (i ? "," : "") + std::to_string(values[i]);
  return text + "]";
}

Argument* create(Argument argument) {
  const Lock lock(mutex);
  return *arguments.insert(new Argument(std::move(argument))).first;
}

int destroy(Argument* argument) {
  const Lock lock(mutex);
  if (!arguments.erase(argument)) return 0;
  for (Argument* member : argument->members) destroy(member);
  return delete argument, 0;
}

int accept(const std::string& kernel, const std::string& json, size_t* number) {
  {
    const Lock lock(mutex);
    const auto [entry, is_new] = call_numbers.try_emplace("[\"" + kernel + "\"" + json + "]", calls.size());
    if (is_new) calls.push_back({kernel, kernel});
    if (calls[*number = entry->second].accepted) return 0;
  }
  return tell_python("judge", *number, 0, ("[\"" + kernel + "\"" + json + "]").c_str());
}

int launch(const Executor& executor, Stream stream) {
  const Lock lock(mutex);
  const std::string& label = calls[executor.call].label;
  trace("launch " + label);
  if (getenv("DRY_NPU_DETAILS")) undescribed += "[" + executor.located + "null],";
  if (Graph* graph = recording()) {
    graph->calls.push_back(executor.call);
  } else {
    count_call(executor.call);
  }
  return enqueue(stream, label, executor.memory);
}
}  // namespace

void count_call(size_t call) {
  const Lock lock(mutex);
  ++calls[call].count;
}

bool same_kernel(size_t call, size_t other) { return calls[call].kernel == calls[other].kernel; }

const std::string& description_of(const void* argument) { return static_cast<const Argument*>(argument)->json; }

extern "C" {
void dry_accept(size_t call, const char* label) {
  const Lock lock(mutex);
  calls[call].label = label;
  calls[call].accepted = true;
}
void dry_forget_verdicts() {
  const Lock lock(mutex);
  for (Call& call : calls) call.accepted = false;
}
uint64_t dry_count(size_t call) { return calls[call].count; }
// The tensors of each launch that this thread has made since it last asked.
const char* dry_take_launches() {
  thread_local std::string taken;
  taken = "[" + std::exchange(undescribed, "") + "null]";
  return taken.c_str();
}

Argument* aclCreateTensor(const int64_t* shape, uint64_t rank, int dtype, const int64_t* strides, int64_t offset, int,
                          const int64_t*, uint64_t, char* storage) {
  Argument tensor{"[\"tensor\"," + std::to_string(dtype) + "," + json_list(shape, rank) + "," + json_list(strides, rank) + "]", {}, {}};
  int64_t span = 1;
  for (uint64_t axis = 0; axis < rank; ++axis) span += (shape[axis] - 1) * strides[axis];
  // 4-bit types count their elements in halves of a byte.
  const int per_byte = dtype == 29 || dtype == 40 || dtype == 41 ? 2 : 1;
  if (std::find(shape, shape + rank, 0) == shape + rank) {
    tensor.memory = {reading(storage + offset * element_bytes(dtype) / per_byte, span * element_bytes(dtype) / per_byte)};
    tensor.located = "[" + tensor.json + "," + std::to_string(tensor.memory[0].begin) + "],";
  }
  return create(std::move(tensor));
}

Argument* aclCreateScalar(const void* value, int dtype) {
  int64_t bits = 0;
  memcpy(&bits, value, std::min(element_bytes(dtype), sizeof bits));
  return create({"[\"scalar\"," + std::to_string(dtype) + "," + std::to_string(bits) + "]", {}, {}});
}

Argument* aclCreateIntArray(const int64_t* values, uint64_t count) {
  return create({"[\"integers\"," + json_list(values, count) + "]", {}, {}});
}

Argument* aclCreateTensorList(Argument* const* tensors, uint64_t count) {
  Argument list{"[\"tensors\"", {}, {tensors, tensors + count}};
  for (const Argument* tensor : list.members) {
    if (!tensor) continue;
    list.json += "," + tensor->json;
    list.located += tensor->located;
    list.memory.insert(list.memory.end(), tensor->memory.begin(), tensor->memory.end());
  }
  list.json += "]";
  return create(std::move(list));
}

int aclDestroyTensor(Argument* tensor) { return destroy(tensor); }
int aclDestroyScalar(Argument* scalar) { return destroy(scalar); }
int aclDestroyIntArray(Argument* array) { return destroy(array); }
int aclDestroyTensorList(Argument* list) { return destroy(list); }

// Every aclnn<Kernel>GetWorkspaceSize comes here, whatever its arguments. They end in the addresses
// of two zeroed variables of the caller: the workspace's size and the executor.
int dry_plan(const char* kernel, intptr_t first, va_list rest) {
  constexpr size_t count = 96;
  intptr_t words[count] = {first};
  for (size_t i = 1; i < count; ++i) words[i] = va_arg(rest, intptr_t);
  const auto is_result = [frame = intptr_t(__builtin_frame_address(0))](intptr_t word) {
    return word > frame && word < frame + (1 << 16) && word % 8 == 0 && *reinterpret_cast<intptr_t*>(word) == 0;
  };
  Executor executor;
  std::string json;
  for (size_t i = 0; i + 1 < count; ++i) {
    if (is_result(words[i]) && is_result(words[i + 1])) {
      if (int error = accept(kernel, json, &executor.call)) return error;
      return *reinterpret_cast<Executor**>(words[i + 1]) = new Executor(std::move(executor)), 0;
    }
    const Lock lock(mutex);
    auto* argument = reinterpret_cast<Argument*>(words[i]);
    if (arguments.count(argument)) {
      json += "," + argument->json;
      executor.located += argument->located;
      executor.memory.insert(executor.memory.end(), argument->memory.begin(), argument->memory.end());
    } else {
      json += "," + std::to_string(int32_t(words[i]));
    }
  }
  return fail(kInvalidArgument, std::string("the arguments of aclnn") + kernel + " have no end");
}

int dry_launch(void*, uint64_t, Executor* executor, Stream stream) {
  const int error = launch(*executor, stream);
  return delete executor, error;
}

int dry_launch_ascendc(const char* kernel, Stream stream, const std::vector<Access>& inputs) {
  Executor executor{0, inputs};
  if (int error = accept(std::string("ascendc:") + kernel, "", &executor.call)) return error;
  return launch(executor, stream);
}

// For a host of another plugin, whose Triton kernels reach no function of CANN here.
int dry_launch_foreign(const char* kernel, Stream stream) { return dry_launch_ascendc(kernel, stream, {}); }

int aclopCompileAndExecute(const char* name) {
  trace(std::string("aclop ") + name);
  if (capturing || getenv("DRY_NPU_STRICT")) {
    return fail(kInvalidArgument, std::string(name) + " has no aclnn kernel here, and would be compiled just in time");
  }
  return 0;
}
int aclopCompileAndExecuteV2(const char* name) { return aclopCompileAndExecute(name); }
}
}  // namespace dry
