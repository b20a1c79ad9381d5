// Streams and events. Work is done at once, but vector clocks tell what a card would have ordered.
#include <algorithm>
#include <deque>
#include <map>
#include <memory>

#include "dry.h"

namespace dry {
namespace {
// For each stream, how much of its work is known to be over.
using Clock = std::map<Stream, uint64_t>;

struct Use {
  Access access;
  uint64_t tick;
  std::shared_ptr<std::string> work;
};

struct Queue {
  Clock clock;
  std::deque<Use> unsettled;  // what the host has not waited for, oldest first
};

struct Event {
  Clock clock;
  Graph* captured_in;
  size_t polls = 0;
};

std::map<Stream, Queue> queues;
std::map<intptr_t, Event> events;
std::set<Stream> captured_streams;
Clock host;
constexpr size_t kPollsInALoop = 200;
// An idle engine polls its copies once a step, and each step uploads something.
constexpr size_t kPollsBetweenSteps = 2000;
size_t polls_since_work = 0;
thread_local Stream last_stream;
thread_local std::shared_ptr<std::string> last_work;

void merge(Clock& into, const Clock& other) {
  for (const auto& [stream, tick] : other) into[stream] = std::max(into[stream], tick);
}

void host_has_seen(const Clock& clock) {
  merge(host, clock);
  for (auto& [stream, queue] : queues) {
    auto& uses = queue.unsettled;
    while (!uses.empty() && uses.front().tick <= host[stream]) uses.pop_front();
  }
}

int use(const Access& access) {
  if (Graph* graph = recording()) graph->accesses.insert(access);
  if (recording() && !capturing) return 0;  // a task update runs nothing
  Queue& own = queues[last_stream];
  for (const auto& [stream, other] : queues) {
    if (stream == last_stream) continue;
    const uint64_t known = own.clock[stream];
    for (auto earlier = other.unsettled.rbegin(); earlier != other.unsettled.rend() && earlier->tick > known; ++earlier) {
      const Access& first = earlier->access;
      if ((first.writes || access.writes) && first.begin < access.end && access.begin < first.end) {
        return fail(kInvalidArgument, "`" + *last_work + "` " + (access.writes ? "overwrites" : "uses") + " memory that `" +
                                          *earlier->work + "` " + (first.writes ? "wrote" : "reads") +
                                          " on another stream, with no event between them");
      }
    }
  }
  own.unsettled.push_back({access, own.clock[last_stream], last_work});
  return 0;
}
}  // namespace

int enqueue(Stream stream, const std::string& work, const std::vector<Access>& accesses) {
  const Lock lock(mutex);
  if (capturing && !is_captured(stream)) {
    return fail(kCaptureDependency, "`" + work + "` is on a stream that has not joined the capture");
  }
  Clock& clock = queues[stream].clock;
  merge(clock, host);
  ++clock[stream];
  polls_since_work = 0;
  last_stream = stream;
  last_work = std::make_shared<std::string>(work);
  for (const Access& access : accesses) {
    if (int error = use(access)) return error;
  }
  return 0;
}

void forget_last_use(Stream stream) {
  const Lock lock(mutex);
  if (!queues[stream].unsettled.empty()) queues[stream].unsettled.pop_back();
}

int wait_on_host(const std::string& what) {
  trace(what);
  if (capturing) return fail(kStreamCaptured, "`" + what + "` waits inside a capture");
  return 0;
}

void settle(Stream stream) {
  const Lock lock(mutex);
  host_has_seen(queues[stream].clock);
}

bool is_captured(Stream stream) {
  const Lock lock(mutex);
  return captured_streams.count(stream);
}

void begin_capture(Stream stream) {
  const Lock lock(mutex);
  captured_streams = {stream};
}

int end_capture(Stream origin) {
  const Lock lock(mutex);
  bool joined = true;
  for (Stream stream : captured_streams) joined &= queues[origin].clock[stream] >= queues[stream].clock[stream];
  // Nothing that was captured has run, so it conflicts with nothing.
  for (Stream stream : captured_streams) settle(stream);
  captured_streams.clear();
  return joined ? 0 : fail(kCaptureDependency, "a stream that joined the capture was not waited for before its end");
}

extern "C" {
// CANN's arguments do not tell results from inputs, so the shadow names the last launch's.
int dry_wrote(void* memory, size_t bytes) {
  const Lock lock(mutex);
  return last_work ? use(writing(memory, bytes)) : 0;
}
// The last launch has touched only some rows of the table that starts here.
void dry_leave_table(void* table) {
  const Lock lock(mutex);
  auto& uses = queues[last_stream].unsettled;
  const auto is_of_table = [&](const Use& each) { return each.work == last_work && each.access.begin == uintptr_t(table); };
  uses.erase(std::remove_if(uses.begin(), uses.end(), is_of_table), uses.end());
}
uint64_t dry_progress(Stream observer, Stream stream) {
  const Lock lock(mutex);
  return std::max(queues[observer].clock[stream], host[stream]);
}

int aclrtCreateStream(Stream* stream) { return *stream = new_handle(), 0; }
int aclrtCreateStreamWithConfig(Stream* stream) { return aclrtCreateStream(stream); }
int aclrtStreamGetId(Stream stream, int32_t* id) { return *id = stream, 0; }
int aclrtCreateEventWithFlag(intptr_t* event) { return *event = new_handle(), 0; }
int aclrtCreateEventExWithFlag(intptr_t* event) { return aclrtCreateEventWithFlag(event); }
int aclrtDestroyEvent(intptr_t event) {
  const Lock lock(mutex);
  return events.erase(event), 0;
}

int aclrtRecordEvent(intptr_t event, Stream stream) {
  const Lock lock(mutex);
  events[event] = {queues[stream].clock, is_captured(stream) ? capturing : nullptr};
  return 0;
}

int aclrtStreamWaitEvent(Stream stream, intptr_t handle) {
  const Lock lock(mutex);
  const Event& event = events[handle];
  if (capturing && event.captured_in == capturing) {
    captured_streams.insert(stream);
  } else if (is_captured(stream)) {
    return fail(kCaptureDependency, "a captured stream waits for an event that was recorded outside the capture");
  }
  return merge(queues[stream].clock, event.clock), 0;
}

int aclrtSynchronizeEvent(intptr_t event) {
  if (int error = wait_on_host("sync event")) return error;
  const Lock lock(mutex);
  return host_has_seen(events[event].clock), 0;
}

// A card may be as slow as it likes, so an event is over only if the host has waited for it, or polls
// it in a loop. Otherwise the allocators' polls would order streams that the program has not.
int aclrtQueryEventStatus(intptr_t handle, int* complete) {
  const Lock lock(mutex);
  // What HCCL's watchdog thread learns orders nothing that the program does.
  if (!on_python_thread()) return *complete = 1, 0;
  const Clock& clock = events[handle].clock;
  if (++polls_since_work > kPollsInALoop || ++events[handle].polls > kPollsBetweenSteps) host_has_seen(clock);
  *complete = std::all_of(clock.begin(), clock.end(), [](const auto& each) { return each.second <= host[each.first]; });
  return 0;
}
int aclrtQueryEventWaitStatus(intptr_t, int* waiting) { return *waiting = 0, 0; }
int aclrtEventElapsedTime(float* milliseconds) { return *milliseconds = 0, 0; }
int aclrtStreamQuery(Stream stream, int* busy) { return settle(stream), *busy = 0; }

int aclrtSynchronizeStream(Stream stream) {
  if (int error = wait_on_host("sync stream")) return error;
  return settle(stream), 0;
}
int aclrtSynchronizeStreamWithTimeout(Stream stream) { return aclrtSynchronizeStream(stream); }

int aclrtSynchronizeDevice() {
  if (int error = wait_on_host("sync device")) return error;
  const Lock lock(mutex);
  for (const auto& [stream, queue] : queues) settle(stream);
  return 0;
}
int aclrtSynchronizeDeviceWithTimeout() { return aclrtSynchronizeDevice(); }
}
}  // namespace dry
