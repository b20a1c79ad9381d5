// How vector instructions address UB: masks, repeats, and block and repeat strides.
#include <algorithm>
#include <cmath>

#include "machine.h"

namespace host_model {
namespace {

constexpr uint32_t kBlocksPerRepeat = kRepeatBytes / kBlockBytes;
constexpr uint32_t kWordsPerRepeat = kRepeatBytes / 4;

struct alignas(8) RepeatData {
  uint8_t bytes[kRepeatBytes];
};

// Zero is refused too: the 950 does not promise that it does nothing.
void check_repeats(int64_t repeats) {
  if (repeats < 1 || repeats > 255) fail("%ld repeats are outside 1-255", repeats);
}

void check_mask(uint64_t mask, uint32_t lanes) {
  if (mask < 1 || mask > lanes) fail("mask %lu is outside 1-%u", mask, lanes);
}

// The widest operand decides how many elements make a repeat.
uint32_t lanes_per_repeat(const Elementwise& instruction) {
  return kRepeatBytes / std::max(instruction.dst.element_bytes, instruction.a.element_bytes);
}

// Calls move(offset in UB, offset in the repeat, bytes) for each piece of one repeat.
template <typename Move>
void for_each_piece(const Operand& operand, uint32_t repeat, uint32_t lanes, Move move) {
  const uint32_t bytes = lanes * operand.element_bytes;
  const uint32_t piece = operand.block_stride == 1 ? kRepeatBytes : kBlockBytes;
  const uint64_t start = uint64_t{repeat} * operand.repeat_stride * kBlockBytes;
  for (uint32_t done = 0; done < bytes; done += piece) {
    move(start + uint64_t{done} * operand.block_stride, done, std::min(piece, bytes - done));
  }
}

void read_repeat(const Operand& src, uint32_t repeat, uint32_t lanes, void* out, bool in_place) {
  for_each_piece(src, repeat, lanes, [&](uint64_t offset, uint32_t done, uint32_t bytes) {
    read_ub(src.tensor, offset, bytes, static_cast<uint8_t*>(out) + done, in_place);
  });
}

void write_repeat(const Operand& dst, uint32_t repeat, uint32_t lanes, const RepeatData& data) {
  if (dst.block_stride == 0) fail("the destination's block stride is 0");
  for_each_piece(dst, repeat, lanes, [&](uint64_t offset, uint32_t done, uint32_t bytes) {
    write_ub(dst.tensor, offset, bytes, data.bytes + done);
  });
}

bool coincide(const Operand& a, const Operand& b) {
  return a.tensor.address == b.tensor.address && a.element_bytes == b.element_bytes &&
         a.block_stride == b.block_stride && a.repeat_stride == b.repeat_stride;
}

void run_repeats(const Elementwise& instruction, int64_t repeats, uint32_t mask,
                 uint32_t last_mask) {
  const auto& [name, function, dst, a, b, scalar] = instruction;
  check_repeats(repeats);
  for (const Operand* operand : {&dst, &a, &b}) check_aligned(operand->tensor);
  RepeatData result, a_data, b_data;
  for (uint32_t repeat = 0; repeat < repeats; ++repeat) {
    const uint32_t lanes = repeat + 1 < repeats ? mask : last_mask;
    read_repeat(a, repeat, lanes, &a_data, coincide(a, dst));
    read_repeat(b, repeat, lanes, &b_data, coincide(b, dst));
    function(&result, &a_data, &b_data, scalar, lanes);
    write_repeat(dst, repeat, lanes, result);
  }
}

}  // namespace

void run_strided(const Elementwise& instruction, uint64_t mask, int64_t repeats) {
  issue(kVector, instruction.name);
  check_mask(mask, lanes_per_repeat(instruction));
  run_repeats(instruction, repeats, mask, mask);
}

void run_contiguous(Elementwise instruction, int64_t count) {
  issue(kVector, instruction.name);
  const uint32_t lanes = lanes_per_repeat(instruction);
  for (Operand* operand : {&instruction.dst, &instruction.a, &instruction.b}) {
    operand->repeat_stride = lanes * operand->element_bytes / kBlockBytes;
  }
  const int64_t repeats = (count + lanes - 1) / lanes;
  run_repeats(instruction, repeats, lanes, count - (repeats - 1) * lanes);
}

void reduce_max(UbRef dst, int32_t dst_stride, const Operand& src, int32_t mask, int32_t repeats) {
  issue(kVector, "ReduceRepeat");
  check_mask(mask, kWordsPerRepeat);
  check_repeats(repeats);
  check_aligned(src.tensor);
  for (int32_t repeat = 0; repeat < repeats; ++repeat) {
    float values[kWordsPerRepeat];
    read_repeat(src, repeat, mask, values, false);
    if (std::any_of(values, values + mask, [](float value) { return std::isnan(value); })) {
      fail("the result for NaN is undocumented");
    }
    write_ub(dst, repeat * dst_stride * sizeof(float), sizeof(float),
             std::max_element(values, values + mask));
  }
}

void broadcast_to_blocks(const Operand& dst, UbRef src, uint32_t repeats) {
  issue(kVector, "Brcb");
  check_repeats(repeats);
  check_aligned(dst.tensor);
  check_aligned(src);
  const uint32_t size = dst.element_bytes;
  for (uint32_t repeat = 0; repeat < repeats; ++repeat) {
    RepeatData elements, blocks;
    read_ub(src, repeat * kBlocksPerRepeat * size, kBlocksPerRepeat * size, &elements);
    for (uint32_t byte = 0; byte < kRepeatBytes; ++byte) {
      blocks.bytes[byte] = elements.bytes[byte / kBlockBytes * size + byte % size];
    }
    write_repeat(dst, repeat, kRepeatBytes / size, blocks);
  }
}

void compare_equal(UbRef dst, UbRef src, int32_t value, uint32_t count) {
  issue(kVector, "Compares");
  if (count % kWordsPerRepeat != 0) fail("the count is not a whole number of repeats");
  check_repeats(count / kWordsPerRepeat);
  check_aligned(dst);
  check_aligned(src);
  for (uint32_t repeat = 0; repeat < count / kWordsPerRepeat; ++repeat) {
    int32_t values[kWordsPerRepeat];
    read_ub(src, repeat * kRepeatBytes, kRepeatBytes, values);
    uint64_t bits = 0;
    for (uint32_t lane = 0; lane < kWordsPerRepeat; ++lane) {
      bits |= uint64_t{values[lane] == value} << lane;
    }
    write_ub(dst, repeat * sizeof bits, sizeof bits, &bits);
  }
}

void gather(UbRef dst, UbRef src, UbRef offsets, uint32_t base, uint32_t element_bytes,
            uint32_t count) {
  issue(kVector, "Gather");
  check_repeats((uint64_t{count} * element_bytes + kRepeatBytes - 1) / kRepeatBytes);
  for (UbRef tensor : {dst, src, offsets}) check_aligned(tensor);
  for (uint32_t i = 0; i < count; ++i) {
    uint32_t offset, element;
    read_ub(offsets, i * sizeof offset, sizeof offset, &offset);
    if (base % element_bytes != 0 || offset % element_bytes != 0) fail("an offset is unaligned");
    read_ub(src, uint64_t{base} + offset, element_bytes, &element);
    write_ub(dst, i * element_bytes, element_bytes, &element);
  }
}

}  // namespace host_model
