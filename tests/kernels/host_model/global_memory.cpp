// DataCopyPad in both directions: bounds, who writes which block, and the traffic counts.
#include <algorithm>
#include <unordered_map>
#include <vector>

#include "machine.h"

namespace host_model {
namespace {

struct Tensor {
  Role role;
  uintptr_t begin;
  uintptr_t end;
};

struct BlockWriter {
  uint32_t core;
  uint32_t written_bytes;  // a bit per byte
  uint32_t last_copy;
};

std::vector<Tensor> tensors;
std::unordered_map<uintptr_t, BlockWriter> writers;

uint32_t padded_bytes(const CopyShape& shape) {
  return (shape.block_bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
}

uintptr_t gm_address(GmRef gm, const CopyShape& shape, uint32_t block) {
  return gm.address + block * (shape.block_bytes + shape.gm_gap_bytes);
}

uint64_t ub_offset(const CopyShape& shape, uint32_t block) {
  return block * (padded_bytes(shape) + shape.ub_gap_blocks * kBlockBytes);
}

Role check_copy(GmRef gm, UbRef ub, const CopyShape& shape) {
  if (shape.block_count < 1 || shape.block_count > 4095) fail("blockCount is outside 1-4095");
  if (shape.block_bytes < 1 || shape.block_bytes > 2097151) fail("blockLen is outside 1-2097151");
  if (shape.block_bytes % shape.element_bytes != 0) fail("blockLen splits an element");
  if (shape.ub_gap_blocks > 65535) fail("the stride in UB is above 65535");
  if (position_of(ub) == Position::VECCALC) fail("A2/A3 copy only to and from VECIN and VECOUT");
  check_aligned(ub);

  const uintptr_t end = gm_address(gm, shape, shape.block_count - 1) + shape.block_bytes;
  for (const Tensor& tensor : tensors) {
    if (tensor.begin <= gm.address && gm.address < end && end <= std::min(tensor.end, gm.end)) {
      return tensor.role;
    }
  }
  fail("the copy is out of bounds in global memory");
}

void record_write(uintptr_t at, uintptr_t end) {
  while (at < end) {
    const uint64_t length = std::min(end - at, kBlockBytes - at % kBlockBytes);
    const auto mask = static_cast<uint32_t>(((uint64_t{1} << length) - 1) << at % kBlockBytes);
    BlockWriter& writer =
        writers.try_emplace(at / kBlockBytes, BlockWriter{core_index(), 0, 0}).first->second;
    if (writer.core != core_index()) fail("core %u writes the same 32-byte block", writer.core);
    if ((writer.written_bytes & mask) != 0 && !has_finished(kStore, writer.last_copy)) {
      fail("race in global memory: two copies write the same bytes");
    }
    writer.written_bytes |= mask;
    writer.last_copy = current.number;
    at += length;
  }
}

}  // namespace

void reset_global_memory() {
  tensors.clear();
  writers = {};
}

void declare_tensor(Role role, const void* data, uint64_t bytes) {
  const auto begin = reinterpret_cast<uintptr_t>(data);
  tensors.push_back({role, begin, begin + bytes});
}

void copy_in(UbRef dst, GmRef src, const CopyShape& shape) {
  issue(kLoad, "DataCopyPad to UB");
  const Role role = check_copy(src, dst, shape);
  for (uint32_t block = 0; block < shape.block_count; ++block) {
    const uint64_t offset = ub_offset(shape, block);
    write_ub(dst, offset, shape.block_bytes,
             reinterpret_cast<const void*>(gm_address(src, shape, block)));
    clobber_ub(dst, offset + shape.block_bytes, padded_bytes(shape) - shape.block_bytes);
  }
  const uint64_t bytes = uint64_t{shape.block_count} * shape.block_bytes;
  (role == Role::kSlots ? counts.slot_bytes : counts.input_bytes) += bytes;
  counts.input_copies += role != Role::kSlots;
}

void copy_out(GmRef dst, UbRef src, const CopyShape& shape) {
  issue(kStore, "DataCopyPad to GM");
  if (check_copy(dst, src, shape) != Role::kCache) fail("the copy overwrites an input");
  for (uint32_t block = 0; block < shape.block_count; ++block) {
    const uintptr_t address = gm_address(dst, shape, block);
    record_write(address, address + shape.block_bytes);
    read_ub(src, ub_offset(shape, block), shape.block_bytes, reinterpret_cast<void*>(address));
  }
  counts.output_bytes += uint64_t{shape.block_count} * shape.block_bytes;
  ++counts.output_copies;
}

}  // namespace host_model
