// Ordering between and within a core's pipes, as a vector clock per pipe.
#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <string>

#include "machine.h"

namespace host_model {

Instruction current;

namespace {

constexpr int32_t kEventIds = 8;

// For each pipe, the number of its last instruction that is known to be over.
using Clock = std::array<uint32_t, kPipeCount>;

struct Flag {
  bool is_set;
  Clock clock;
};

struct Pipes {
  Clock issued;
  Clock known[kPipeCount];
  Flag flags[kPipeCount][kPipeCount][kEventIds];
} pipes;

std::set<std::string> barrier_lines;
std::string left_out_barrier;
bool is_listing_barriers = false;

Flag& flag(Pipe from, Pipe to, int32_t id) {
  if (id < 0 || id >= kEventIds) fail("event id %d is outside 0-7", id);
  return pipes.flags[from][to][id];
}

}  // namespace

const char* pipe_name(Pipe pipe) {
  static const char* const names[] = {"S", "V", "MTE2", "MTE3"};
  return names[pipe];
}

void reset_pipes() { pipes = {}; }

uint32_t issued(Pipe pipe) { return pipes.issued[pipe]; }

void issue(Pipe pipe, const char* name) {
  // Only the scalar pipe finishes an instruction before it starts the next.
  if (pipe == kScalar) barrier(kScalar);
  current = {pipe, ++pipes.issued[pipe], name, pipes.known[pipe].data()};
}

void barrier(Pipe pipe) { pipes.known[pipe][pipe] = pipes.issued[pipe]; }

void written_barrier(Pipe pipe, const char* file, int line) {
  if (is_listing_barriers) {
    const char* folder_end = std::strrchr(file, '/');
    const std::string place = (folder_end ? folder_end + 1 : file) + (":" + std::to_string(line));
    barrier_lines.insert(place);
    if (place == left_out_barrier) return;
  }
  barrier(pipe);
}

// `place` is "file:line", "" to leave none out, or null to stop listing. Returns the places of the
// barriers met since the last call.
extern "C" const char* leave_out_barrier(const char* place) {
  static std::string listing;
  listing.clear();
  for (const std::string& line : barrier_lines) listing += line + " ";
  barrier_lines.clear();
  is_listing_barriers = place != nullptr;
  left_out_barrier = place ? place : "";
  return listing.c_str();
}

int32_t unused_event_id(Pipe from, Pipe to) {
  for (int32_t id = 0; id < kEventIds; ++id) {
    if (!flag(from, to, id).is_set) return id;
  }
  fail("all %s_%s event ids are in use", pipe_name(from), pipe_name(to));
}

void set_flag(Pipe from, Pipe to, int32_t id) {
  current.name = "SetFlag";
  Flag& state = flag(from, to, id);
  if (state.is_set) fail("flag %s_%s %d is set twice", pipe_name(from), pipe_name(to), id);
  state = {true, pipes.known[from]};
  state.clock[from] = pipes.issued[from];
}

void wait_flag(Pipe from, Pipe to, int32_t id) {
  current.name = "WaitFlag";
  Flag& state = flag(from, to, id);
  if (!state.is_set) fail("flag %s_%s %d is never set", pipe_name(from), pipe_name(to), id);
  state.is_set = false;
  for (int pipe = 0; pipe < kPipeCount; ++pipe) {
    pipes.known[to][pipe] = std::max(pipes.known[to][pipe], state.clock[pipe]);
  }
}

void check_no_flag_is_left() {
  for (Pipe from : {kScalar, kVector, kLoad, kStore}) {
    for (Pipe to : {kScalar, kVector, kLoad, kStore}) {
      for (const Flag& state : pipes.flags[from][to]) {
        if (state.is_set) fail("a flag %s_%s is left set", pipe_name(from), pipe_name(to));
      }
    }
  }
}

}  // namespace host_model
