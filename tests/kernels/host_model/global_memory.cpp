// DataCopyPad in both directions: bounds, who writes which block, and the traffic counts.
#include <algorithm>
#include <unordered_map>
#include <vector>

#include "machine.h"

namespace host_model {
namespace {

struct Tensor {
  uintptr_t begin;
  uintptr_t end;
  bool is_output;
};

// Masks have a bit per byte. Cores run in turn, so only the latest reader can still be running.
struct BlockHistory {
  uint32_t writer, written, last_write;
  uint32_t reader, read, last_read;
  uint32_t read_by_earlier_cores;
};

std::vector<Tensor> tensors;
std::unordered_map<uintptr_t, BlockHistory> history;

// Slices of one tensor overlap in their spans, so the one given to SetGlobalBuffer comes first.
size_t find_tensor(GmRef gm, uintptr_t end, bool writes) {
  const char* problem = "the copy is out of bounds in global memory";
  for (const bool any_base : {false, true}) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      const Tensor& tensor = tensors[i];
      if (!any_base && tensor.begin != gm.begin) continue;
      if (tensor.begin <= gm.address && gm.address < end && end <= std::min(tensor.end, gm.end)) {
        if (tensor.is_output || !writes) return i;
        problem = "the copy overwrites an input";
      }
    }
  }
  fail("%s", problem);
}

uint32_t padded_bytes(const CopyShape& shape) {
  return (shape.block_bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
}

uintptr_t gm_address(GmRef gm, const CopyShape& shape, uint32_t block) {
  return gm.address + block * (shape.block_bytes + shape.gm_gap_bytes);
}

uint64_t ub_offset(const CopyShape& shape, uint32_t block) {
  return block * (padded_bytes(shape) + shape.ub_gap_blocks * kBlockBytes);
}

size_t check_copy(GmRef gm, UbRef ub, const CopyShape& shape, bool writes) {
  if (shape.block_count < 1 || shape.block_count > 4095) fail("blockCount is outside 1-4095");
  if (shape.block_bytes < 1 || shape.block_bytes > 2097151) fail("blockLen is outside 1-2097151");
  if (shape.block_bytes % shape.element_bytes != 0) fail("blockLen splits an element");
  if (shape.ub_gap_blocks > 65535) fail("the stride in UB is above 65535");
  if (position_of(ub) == Position::VECCALC) fail("A2/A3 copy only to and from VECIN and VECOUT");
  check_aligned(ub);

  return find_tensor(gm, gm_address(gm, shape, shape.block_count - 1) + shape.block_bytes, writes);
}

template <typename Visit>
void visit_blocks(uintptr_t at, uintptr_t end, Visit visit) {
  while (at < end) {
    const uint64_t length = std::min(end - at, kBlockBytes - at % kBlockBytes);
    BlockHistory& block = history[at / kBlockBytes];
    if (block.reader != core_index()) {
      block.read_by_earlier_cores |= block.read;
      block.reader = core_index();
      block.read = 0;
    }
    visit(block, static_cast<uint32_t>(((uint64_t{1} << length) - 1) << at % kBlockBytes));
    at += length;
  }
}

void record_write(uintptr_t at, uintptr_t end) {
  visit_blocks(at, end, [](BlockHistory& block, uint32_t mask) {
    if (block.written != 0 && block.writer != core_index()) {
      fail("core %u writes the same 32-byte block", block.writer);
    }
    if ((block.written & mask) != 0 && !has_finished(kStore, block.last_write)) {
      fail("race in global memory: two copies write the same bytes");
    }
    if ((block.read_by_earlier_cores & mask) != 0) {
      fail("race in global memory: another core reads these bytes");
    }
    if ((block.read & mask) != 0 && !has_finished(kLoad, block.last_read)) {
      fail("race in global memory: the copy does not wait for a read of these bytes");
    }
    block.writer = core_index();
    block.written |= mask;
    block.last_write = current.number;
  });
}

void record_read(uintptr_t at, uintptr_t end) {
  const auto overlaps = [&](const Tensor& it) { return it.is_output && it.begin < end && at < it.end; };
  if (std::none_of(tensors.begin(), tensors.end(), overlaps)) return;
  visit_blocks(at, end, [](BlockHistory& block, uint32_t mask) {
    // The scalar unit reads through a cache that copies do not update.
    const bool can_see = block.writer == core_index() && current.pipe == kLoad;
    if ((block.written & mask) != 0 && !(can_see && has_finished(kStore, block.last_write))) {
      fail("race in global memory: it reads bytes that core %u writes", block.writer);
    }
    block.read |= mask;
    if (current.pipe == kLoad) block.last_read = current.number;
  });
}

}  // namespace

void reset_global_memory() {
  tensors.clear();
  history = {};
}

void declare_tensor(const void* data, uint64_t bytes, bool is_output) {
  const auto begin = reinterpret_cast<uintptr_t>(data);
  tensors.push_back({begin, begin + bytes, is_output});
}

void copy_in(UbRef dst, GmRef src, const CopyShape& shape) {
  issue(kLoad, "DataCopyPad to UB");
  Traffic& traffic = counts.tensors[check_copy(src, dst, shape, false)];
  for (uint32_t block = 0; block < shape.block_count; ++block) {
    const uint64_t offset = ub_offset(shape, block);
    const uintptr_t address = gm_address(src, shape, block);
    record_read(address, address + shape.block_bytes);
    write_ub(dst, offset, shape.block_bytes, reinterpret_cast<const void*>(address));
    clobber_ub(dst, offset + shape.block_bytes, padded_bytes(shape) - shape.block_bytes);
  }
  traffic.read_bytes += uint64_t{shape.block_count} * shape.block_bytes;
  ++traffic.reads;
}

void copy_out(GmRef dst, UbRef src, const CopyShape& shape) {
  issue(kStore, "DataCopyPad to GM");
  Traffic& traffic = counts.tensors[check_copy(dst, src, shape, true)];
  for (uint32_t block = 0; block < shape.block_count; ++block) {
    const uintptr_t address = gm_address(dst, shape, block);
    record_write(address, address + shape.block_bytes);
    read_ub(src, ub_offset(shape, block), shape.block_bytes, reinterpret_cast<void*>(address));
  }
  const uint64_t bytes = uint64_t{shape.block_count} * shape.block_bytes;
  traffic.written_bytes += bytes;
  counts.output_bytes += bytes;
  ++traffic.writes;
}

}  // namespace host_model
