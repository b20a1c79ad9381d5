// The bytes of the Unified Buffer, with the history of each 32-byte block.
#include <algorithm>
#include <cstring>

#include "machine.h"

namespace host_model {
namespace {

struct BlockHistory {
  uint32_t defined_bytes;  // a bit per byte
  Pipe writer;
  uint32_t write;  // instruction numbers; 0 for none
  uint32_t reads[kPipeCount];
  uint32_t distinct_source_read;  // the last vector instruction to read it other than in place
};

uint8_t memory[kUbBytes];
BlockHistory history[kUbBytes / kBlockBytes];

bool is_current(Pipe pipe, uint32_t number) {
  return pipe == current.pipe && number == current.number;
}

void check_ordered(Pipe pipe, uint32_t number, const char* access) {
  if (has_finished(pipe, number) || is_current(pipe, number)) return;
  fail("race in UB: pipe %s does not wait for a %s on pipe %s", pipe_name(current.pipe), access,
       pipe_name(pipe));
}

// Calls visit(history, byte mask) for each block of the range, and returns its first byte.
template <typename Visit>
uint8_t* visit_blocks(UbRef tensor, uint64_t offset, uint32_t bytes, Visit visit) {
  check_buffer_access(tensor, offset, bytes);
  const uint64_t begin = tensor.address + offset;
  for (uint64_t at = begin, end = begin + bytes; at < end;) {
    const uint64_t length = std::min(end - at, kBlockBytes - at % kBlockBytes);
    const uint64_t mask = ((uint64_t{1} << length) - 1) << at % kBlockBytes;
    visit(history[at / kBlockBytes], static_cast<uint32_t>(mask));
    at += length;
  }
  return memory + begin;
}

void record_write(BlockHistory& block) {
  check_ordered(block.writer, block.write, "write");
  for (Pipe pipe : {kScalar, kVector, kLoad, kStore}) {
    check_ordered(pipe, block.reads[pipe], "read");
  }
  if (is_current(kVector, block.distinct_source_read)) fail("source and destination overlap");
  block.writer = current.pipe;
  block.write = current.number;
}

}  // namespace

void reset_unified_buffer() { std::memset(history, 0, sizeof history); }

void check_aligned(UbRef tensor) {
  if (tensor.address % kBlockBytes != 0) fail("a UB operand is not 32-byte aligned");
}

void read_ub(UbRef tensor, uint64_t offset, uint32_t bytes, void* out, bool in_place) {
  const auto* data = visit_blocks(tensor, offset, bytes, [&](BlockHistory& block, uint32_t mask) {
    if (is_current(block.writer, block.write)) fail("source and destination overlap");
    check_ordered(block.writer, block.write, "write");
    if ((block.defined_bytes & mask) != mask) fail("it reads undefined bytes of UB");
    // The write that follows stands for this read, and must still see the earlier ones.
    if (in_place) return;
    block.reads[current.pipe] = current.number;
    if (current.pipe == kVector) block.distinct_source_read = current.number;
  });
  std::memcpy(out, data, bytes);
}

void write_ub(UbRef tensor, uint64_t offset, uint32_t bytes, const void* data) {
  uint8_t* target = visit_blocks(tensor, offset, bytes, [](BlockHistory& block, uint32_t mask) {
    record_write(block);
    block.defined_bytes |= mask;
  });
  std::memcpy(target, data, bytes);
}

void clobber_ub(UbRef tensor, uint64_t offset, uint32_t bytes) {
  visit_blocks(tensor, offset, bytes, [](BlockHistory& block, uint32_t mask) {
    record_write(block);
    block.defined_bytes &= ~mask;
  });
}

void read_scalar(UbRef tensor, uint32_t bytes, void* out) {
  issue(kScalar, "GetValue");
  read_ub(tensor, 0, bytes, out);
}

void write_scalar(UbRef tensor, uint32_t bytes, const void* data) {
  issue(kScalar, "SetValue");
  write_ub(tensor, 0, bytes, data);
}

}  // namespace host_model
