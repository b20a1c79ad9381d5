// The memory that a launch touches. The AscendC binding needs this much of the runtime.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

namespace dry {

using Stream = intptr_t;

struct Access {
  uintptr_t begin, end;
  bool writes;
  bool operator<(const Access& other) const {
    return std::tie(begin, end, writes) < std::tie(other.begin, other.end, other.writes);
  }
};

inline Access reading(const void* at, size_t bytes) { return {uintptr_t(at), uintptr_t(at) + bytes, false}; }
inline Access writing(const void* at, size_t bytes) { return {uintptr_t(at), uintptr_t(at) + bytes, true}; }

}  // namespace dry

extern "C" int dry_launch_ascendc(const char* kernel, dry::Stream stream, const std::vector<dry::Access>& inputs);
