// TPipe's allocation of the Unified Buffer, and TQue's life cycle of a buffer.
#include <deque>
#include <vector>

#include "machine.h"

namespace host_model {
namespace {

constexpr size_t kMaxBuffers = 64;
constexpr uint32_t kMaxQueueBuffersPerPosition = 8;
constexpr int32_t kNoEvent = -1;

enum class State { kFree, kHeld, kQueued };

struct Buffer {
  Position position;
  uint32_t begin;
  uint32_t end;
  State state = State::kHeld;
  int32_t queue = -1;
  uint32_t lease = 0;
  int32_t event = kNoEvent;  // set by the last EnQue or FreeTensor, and not yet waited for
};

struct Queue {
  Pipe producer;
  Pipe consumer;
  size_t depth;
  int32_t first_buffer;
  uint32_t buffer_count;
  uint32_t cursor = 0;
  int32_t last_freed = -1;
  std::deque<int32_t> waiting = {};
};

std::vector<Buffer> buffers;
std::vector<Queue> queues;

Queue& queue_at(int32_t index, const char* call) {
  current.name = call;
  if (index < 0) fail("the queue was never given to InitBuffer");
  return queues[index];
}

Buffer& held_buffer(UbRef tensor) {
  if (tensor.buffer < 0) fail("the tensor has no buffer");
  Buffer& buffer = buffers[tensor.buffer];
  if (buffer.state == State::kQueued) fail("the tensor is used between EnQue and DeQue");
  if (buffer.state == State::kFree || buffer.lease != tensor.lease) {
    fail("the tensor is used after FreeTensor");
  }
  return buffer;
}

void release(int32_t queue, UbRef tensor, State state, Pipe from, Pipe to) {
  Buffer& buffer = held_buffer(tensor);
  if (buffer.queue != queue) fail("the tensor belongs to another queue");
  buffer.state = state;
  buffer.event = unused_event_id(from, to);
  set_flag(from, to, buffer.event);
}

UbRef acquire(int32_t index, Pipe from, Pipe to) {
  Buffer& buffer = buffers[index];
  if (buffer.event != kNoEvent) wait_flag(from, to, buffer.event);
  buffer.event = kNoEvent;
  buffer.state = State::kHeld;
  return {index, buffer.lease, buffer.begin};
}

}  // namespace

void reset_buffers() {
  buffers.clear();
  queues.clear();
}

UbRef init_buffer(Position position, uint32_t bytes) {
  current.name = "InitBuffer";
  const uint32_t begin = buffers.empty() ? 0 : buffers.back().end;
  if (bytes > kUbBytes - begin) fail("%u more bytes do not fit in UB after %u", bytes, begin);
  if (buffers.size() == kMaxBuffers) fail("a kernel may have at most 64 buffers");
  const uint32_t end = begin + (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
  buffers.push_back({position, begin, end});
  counts.ub_bytes = end;
  return {static_cast<int32_t>(buffers.size() - 1), 0, begin};
}

int32_t init_queue(Position position, int32_t depth, uint32_t buffer_count, uint32_t bytes) {
  const auto index = static_cast<int32_t>(queues.size());
  const bool is_input = position == Position::VECIN;
  queues.push_back({is_input ? kLoad : kVector, is_input ? kVector : kStore,
                    static_cast<size_t>(depth), static_cast<int32_t>(buffers.size()),
                    buffer_count});
  for (uint32_t i = 0; i < buffer_count; ++i) {
    init_buffer(position, bytes);
    buffers.back().state = State::kFree;
    buffers.back().queue = index;
  }
  uint32_t at_position = 0;
  for (const Buffer& buffer : buffers) {
    at_position += buffer.queue >= 0 && buffer.position == position;
  }
  if (at_position > kMaxQueueBuffersPerPosition) fail("a position has at most 8 queue buffers");
  return index;
}

UbRef alloc_tensor(int32_t index) {
  Queue& queue = queue_at(index, "AllocTensor");
  for (uint32_t tried = 0; tried < queue.buffer_count; ++tried) {
    const int32_t candidate = queue.first_buffer + queue.cursor++ % queue.buffer_count;
    if (buffers[candidate].state == State::kFree) {
      ++buffers[candidate].lease;
      counts.serial_allocations += candidate == queue.last_freed;
      return acquire(candidate, queue.consumer, queue.producer);
    }
  }
  fail("the queue has no free buffer");
}

void enqueue(int32_t index, UbRef tensor) {
  Queue& queue = queue_at(index, "EnQue");
  if (queue.waiting.size() == queue.depth) fail("the queue is full");
  release(index, tensor, State::kQueued, queue.producer, queue.consumer);
  queue.waiting.push_back(tensor.buffer);
}

UbRef dequeue(int32_t index) {
  Queue& queue = queue_at(index, "DeQue");
  if (queue.waiting.empty()) fail("the queue is empty");
  const int32_t buffer = queue.waiting.front();
  queue.waiting.pop_front();
  return acquire(buffer, queue.producer, queue.consumer);
}

void free_tensor(int32_t index, UbRef tensor) {
  Queue& queue = queue_at(index, "FreeTensor");
  release(index, tensor, State::kFree, queue.consumer, queue.producer);
  queue.last_freed = tensor.buffer;
}

// TPipe's destructor takes back the flags of the last FreeTensor calls.
void drain_queues() {
  for (const Buffer& buffer : buffers) {
    if (buffer.queue >= 0 && buffer.state != State::kFree) fail("a queue buffer is never freed");
  }
  for (const Queue& queue : queues) {
    for (uint32_t i = 0; i < queue.buffer_count; ++i) {
      acquire(queue.first_buffer + i, queue.consumer, queue.producer);
    }
  }
  current.name = "end of kernel";
}

void check_buffer_access(UbRef tensor, uint64_t offset, uint32_t bytes) {
  const Buffer& buffer = held_buffer(tensor);
  const uint64_t end = tensor.address + offset + bytes;
  if (end > buffer.end) fail("the access ends %lu bytes past its UB buffer", end - buffer.end);
}

Position position_of(UbRef tensor) { return held_buffer(tensor).position; }

}  // namespace host_model
