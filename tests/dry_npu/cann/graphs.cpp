// Capture, replay and task updates. graphs.py keeps what a graph computes.
#include <algorithm>

#include "dry.h"

namespace dry {
namespace {
thread_local Graph* updating = nullptr;

struct Task {
  Graph* graph;
  size_t first_call, end_call;
};
Task* open_task = nullptr;
}  // namespace

Graph* capturing = nullptr;

Graph* recording() { return capturing ? capturing : updating; }

extern "C" {
int aclmdlRICaptureBegin(Stream stream) {
  if (capturing) return fail(kStreamCaptured, "a capture is already under way");
  capturing = new Graph;
  begin_capture(stream);
  trace("begin " + std::to_string(intptr_t(capturing)));
  return tell_python("begin_capture", intptr_t(capturing));
}

int aclmdlRICaptureEnd(Stream stream, Graph** graph) {
  *graph = capturing;
  capturing = nullptr;
  tell_python("end_capture");
  return end_capture(stream);
}

int aclmdlRICaptureGetInfo(Stream stream, int* active, Graph** graph) {
  *active = is_captured(stream);
  if (graph) *graph = capturing;
  return 0;
}

int aclmdlRIGetId(Graph* graph, uint32_t* id) { return *id = graph->id, 0; }

int aclmdlRIExecuteAsync(Graph* graph, Stream stream) {
  trace("replay " + std::to_string(intptr_t(graph)));
  if (int error = enqueue(stream, "replay", {graph->accesses.begin(), graph->accesses.end()})) return error;
  for (size_t call : graph->calls) count_call(call);
  return tell_python("replay", intptr_t(graph), stream);
}

int aclmdlRICaptureTaskGrpBegin(Stream stream) {
  if (!is_captured(stream)) return fail(107029, "a task group needs a stream that is being captured");
  open_task = new Task{capturing, capturing->calls.size(), 0};
  return tell_python("begin_task", intptr_t(open_task));
}

int aclmdlRICaptureTaskGrpEnd(Stream, Task** task) {
  open_task->end_call = capturing->calls.size();
  *task = open_task;
  return tell_python("end_task");
}

// Python hears of an update's launches as of a capture's, and compares them with the task's.
int aclmdlRICaptureTaskUpdateBegin(Stream stream, Task* task) {
  if (int error = tell_python("begin_update", intptr_t(task), stream)) return error;
  static Graph launches;
  launches = {};
  updating = &launches;
  open_task = task;
  return 0;
}

int aclmdlRICaptureTaskUpdateEnd(Stream) {
  Graph &graph = *open_task->graph, &launches = *updating;
  updating = nullptr;
  const auto first = graph.calls.begin() + open_task->first_call, end = graph.calls.begin() + open_task->end_call;
  const bool alike = std::equal(first, end, launches.calls.begin(), launches.calls.end(), same_kernel);
  if (alike) {
    std::copy(launches.calls.begin(), launches.calls.end(), first);
    graph.accesses.merge(launches.accesses);
  }
  tell_python("end_update", alike);
  return alike ? 0 : fail(kInvalidArgument, "an update must launch the same kernels as its task group did");
}

// torch_npu makes its external events of these two.
int aclrtValueWait(void* flag, uint64_t value, uint32_t, Stream stream) {
  if (!is_captured(stream)) return fail(kInvalidArgument, "only a graph's wait for an external event is modelled");
  return tell_python("wait_for_value", intptr_t(flag), value);
}
int aclrtValueWrite(void* flag, uint64_t value) { return tell_python("write_value", intptr_t(flag), value); }
}
}  // namespace dry
