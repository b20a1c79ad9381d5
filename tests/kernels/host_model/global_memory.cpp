// Copies and scalar accesses to global memory: bounds, races, and the traffic counts.
#include <algorithm>
#include <cstring>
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

// Scalar writes wait in a core's data cache, which is written back in lines of 64 bytes.
constexpr uint32_t kLineBytes = 64;
struct Line {
  uint32_t core;
  bool is_written_by_scalar, is_written_by_copy;
};
std::unordered_map<uintptr_t, Line> written_lines;
bool cache_is_fresh = false, cache_is_dirty = false;

void record_line(uintptr_t at, bool by_scalar) {
  Line& line =
      written_lines.try_emplace(at / kLineBytes, Line{core_index(), false, false}).first->second;
  (by_scalar ? line.is_written_by_scalar : line.is_written_by_copy) = true;
  if (line.is_written_by_scalar && (line.is_written_by_copy || line.core != core_index())) {
    fail("a scalar write shares its 64-byte line with a copy or with another core");
  }
}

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
  return (shape.left_padding + shape.block_bytes + shape.right_padding + kBlockBytes - 1) /
         kBlockBytes * kBlockBytes;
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
  if (std::max(shape.left_padding, shape.right_padding) > 32) fail("the padding is above 32 bytes");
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
      block.read = block.last_read = 0;
    }
    visit(block, static_cast<uint32_t>(((uint64_t{1} << length) - 1) << at % kBlockBytes));
    at += length;
  }
}

// The value fills the last block only if the copy asks for some padding.
void pad(UbRef dst, uint64_t offset, uint32_t bytes, const CopyShape& shape) {
  if (!shape.padding_value || shape.left_padding + shape.right_padding == 0) {
    return clobber_ub(dst, offset, bytes);
  }
  for (uint32_t done = 0; done < bytes; done += shape.element_bytes) {
    write_ub(dst, offset + done, shape.element_bytes, shape.padding_value);
  }
}

void record_write(uintptr_t at, uintptr_t end) {
  for (uintptr_t line = at / kLineBytes * kLineBytes; line < end; line += kLineBytes) {
    record_line(line, false);
  }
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
  const auto overlaps = [&](const Tensor& it) {
    return it.is_output && it.begin < end && at < it.end;
  };
  if (std::none_of(tensors.begin(), tensors.end(), overlaps)) return;
  for (uintptr_t line = at / kLineBytes; line * kLineBytes < end; ++line) {
    const auto found = written_lines.find(line);
    if (found == written_lines.end() || !found->second.is_written_by_scalar) continue;
    if (found->second.core != core_index() || (current.pipe == kLoad && cache_is_dirty)) {
      fail("race in global memory: it reads a line that may still be in a data cache");
    }
  }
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
  written_lines = {};
  cache_is_fresh = cache_is_dirty = false;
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
    const uint64_t end = offset + shape.left_padding + shape.block_bytes;
    pad(dst, offset, shape.left_padding, shape);
    write_ub(dst, offset + shape.left_padding, shape.block_bytes, reinterpret_cast<void*>(address));
    pad(dst, end, offset + padded_bytes(shape) - end, shape);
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

void read_cached(GmRef src, uint32_t bytes, void* out) {
  issue(kScalar, "GetValue from GM");
  Traffic& traffic = counts.tensors[find_tensor(src, src.address + bytes, false)];
  if (!cache_is_fresh) fail("the data cache may be stale: it has not been invalidated");
  record_read(src.address, src.address + bytes);
  std::memcpy(out, reinterpret_cast<void*>(src.address), bytes);
  traffic.read_bytes += bytes;
}

void write_cached(GmRef dst, uint32_t bytes, const void* data) {
  issue(kScalar, "SetValue to GM");
  Traffic& traffic = counts.tensors[find_tensor(dst, dst.address + bytes, true)];
  // The rest of a stale line would be written back too.
  if (!cache_is_fresh) fail("the data cache may be stale: it has not been invalidated");
  record_line(dst.address, true);
  visit_blocks(dst.address, dst.address + bytes, [](BlockHistory& block, uint32_t mask) {
    if ((block.read_by_earlier_cores & mask) != 0) {
      fail("race in global memory: another core reads these bytes");
    }
    if ((block.read & mask) != 0 && !has_finished(kLoad, block.last_read)) {
      fail("race in global memory: the write does not wait for a read of these bytes");
    }
  });
  std::memcpy(reinterpret_cast<void*>(dst.address), data, bytes);
  cache_is_dirty = true;
  traffic.written_bytes += bytes;
  counts.output_bytes += bytes;
}

void clean_data_cache() {
  cache_is_fresh = true;
  cache_is_dirty = false;
}

void check_data_cache_is_clean() {
  if (cache_is_dirty) fail("a scalar write is left in the data cache");
  cache_is_fresh = false;
}

}  // namespace host_model
