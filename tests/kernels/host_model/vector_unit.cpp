// How vector instructions address UB: masks, repeats, and block and repeat strides.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "machine.h"

namespace host_model {

bool integers_wrap = false;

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

void reduce(Reduction kind, bool gives_index, UbRef dst, int32_t dst_stride, const Operand& src,
            int32_t mask, int32_t repeats) {
  issue(kVector, "ReduceRepeat");
  check_mask(mask, kWordsPerRepeat);
  check_repeats(repeats);
  check_aligned(src.tensor);
  for (int32_t repeat = 0; repeat < repeats; ++repeat) {
    float values[kWordsPerRepeat] = {};
    read_repeat(src, repeat, mask, values, false);
    const float* chosen = values;
    if (kind == Reduction::SUM) {
      for (uint32_t sums = kWordsPerRepeat / 2; sums > 0; sums /= 2) {
        for (uint32_t i = 0; i < sums; ++i) values[i] = values[2 * i] + values[2 * i + 1];
      }
    } else if (std::any_of(values, values + mask, [](float value) { return std::isnan(value); })) {
      fail("the result for NaN is undocumented");
    } else {
      chosen = kind == Reduction::MAX ? std::max_element(values, values + mask)
                                      : std::min_element(values, values + mask);
    }
    const auto index = static_cast<uint32_t>(chosen - values);
    write_ub(dst, repeat * dst_stride * sizeof(float), sizeof(float),
             gives_index ? static_cast<const void*>(&index) : chosen);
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

void compare_words(const char* name, UbRef dst, UbRef a, const Operand& b, uint32_t scalar,
                   bool are_floats, Comparison comparison, uint32_t count) {
  issue(kVector, name);
  if (count % kWordsPerRepeat != 0) fail("the count is not a whole number of repeats");
  if (!are_floats && comparison != Comparison::EQ) fail("A2/A3 compare integers only for equality");
  check_repeats(count / kWordsPerRepeat);
  for (UbRef tensor : {dst, a, b.tensor}) check_aligned(tensor);
  for (uint32_t repeat = 0; repeat < count / kWordsPerRepeat; ++repeat) {
    uint32_t left[kWordsPerRepeat], right[kWordsPerRepeat];
    std::fill_n(right, kWordsPerRepeat, scalar);
    read_ub(a, repeat * kRepeatBytes, kRepeatBytes, left);
    read_repeat(b, repeat, kWordsPerRepeat, right, false);
    uint64_t bits = 0;
    for (uint32_t lane = 0; lane < kWordsPerRepeat; ++lane) {
      const auto x = __builtin_bit_cast(float, left[lane]);
      const auto y = __builtin_bit_cast(float, right[lane]);
      const bool holds[] = {x < y, x > y, x == y, x <= y, x >= y, x != y};
      bits |= uint64_t{are_floats ? holds[int(comparison)] : left[lane] == right[lane]} << lane;
    }
    write_ub(dst, repeat * sizeof bits, sizeof bits, &bits);
  }
}

void select_words(UbRef dst, UbRef bits, UbRef a, const Operand& b, uint32_t scalar,
                  uint32_t count) {
  issue(kVector, "Select");
  check_repeats((count + kWordsPerRepeat - 1) / kWordsPerRepeat);
  for (UbRef tensor : {dst, bits, a, b.tensor}) check_aligned(tensor);
  for (uint32_t repeat = 0; repeat * kWordsPerRepeat < count; ++repeat) {
    const uint32_t lanes = std::min(kWordsPerRepeat, count - repeat * kWordsPerRepeat);
    uint32_t chosen[kWordsPerRepeat], other[kWordsPerRepeat];
    uint64_t mask = 0;
    std::fill_n(other, lanes, scalar);
    read_ub(bits, repeat * sizeof mask, (lanes + 7) / 8, &mask);
    read_ub(a, repeat * kRepeatBytes, lanes * 4, chosen, a.address == dst.address);
    read_repeat(b, repeat, lanes, other, b.tensor.address == dst.address);
    for (uint32_t lane = 0; lane < lanes; ++lane) {
      if ((mask >> lane & 1) == 0) chosen[lane] = other[lane];
    }
    write_ub(dst, repeat * kRepeatBytes, lanes * 4, chosen);
  }
}

uint64_t compact(UbRef dst, const Operand& src, const Operand& bits, uint32_t pattern,
                 uint64_t lanes, uint32_t repeats) {
  static constexpr uint8_t kPatterns[] = {0, 0x55, 0xAA, 0x11, 0x22, 0x44, 0x88, 0xFF};
  issue(kVector, "GatherMask");
  if (bits.element_bytes == 0 && (pattern < 1 || pattern > 7)) fail("the pattern is outside 1-7");
  if (lanes == 0 || repeats == 0) fail("there is nothing to gather");
  for (UbRef tensor : {dst, src.tensor, bits.tensor}) check_aligned(tensor);
  const uint32_t size = src.element_bytes;
  std::vector<uint8_t> elements(lanes * size + 4), marks((lanes + 7) / 8, kPatterns[pattern]);
  std::vector<uint8_t> kept(repeats * lanes * size + 4);
  uint64_t bytes = 0;
  for (uint32_t repeat = 0; repeat < repeats; ++repeat) {
    read_repeat(src, repeat, lanes, elements.data(), false);
    if (bits.element_bytes != 0) {
      read_ub(bits.tensor, repeat * bits.repeat_stride * kBlockBytes, marks.size(), marks.data());
    }
    for (uint32_t lane = 0; lane < lanes; ++lane) {
      std::memcpy(&kept[bytes], &elements[lane * size], 4);
      bytes += size * (marks[lane / 8] >> lane % 8 & 1);
    }
  }
  if (bytes > 0) write_ub(dst, 0, bytes, kept.data());
  // The vendor calls only the counted elements valid.
  clobber_ub(dst, bytes, -bytes % kBlockBytes);
  return bytes / size;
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
