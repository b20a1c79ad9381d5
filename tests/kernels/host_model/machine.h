// The modelled vector core, without types. kernel_operator.h puts the vendor's API on top.
//
// Cores run one after another and instructions in program order. Whether the hardware would be
// free to reorder two accesses is decided from the flags and barriers between them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace host_model {

constexpr uint32_t kBlockBytes = 32;
constexpr uint32_t kRepeatBytes = 256;

struct Violation {
  char message[400];
};

// Throws a Violation that names the core and the instruction being run.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);

// launch.cpp

struct Traffic {
  uint64_t read_bytes, written_bytes, reads, writes;
};

struct Counts {
  Traffic tensors[16];  // in the order of their declaration
  uint64_t output_bytes;
  uint64_t writing_cores;
  uint64_t busiest_core_output_bytes;
  uint64_t busiest_core_scalar_accesses;  // GetValue and SetValue
  uint64_t busiest_core_instructions;     // on all pipes
  uint64_t ub_bytes;
  uint64_t serial_allocations;  // AllocTensor calls that wait for the queue's latest FreeTensor
};
extern Counts counts;

void run_on_cores(uint32_t cores, void (*kernel)(void*), void* arguments);
uint32_t core_index();
uint32_t core_count();

// pipes.cpp

enum Pipe : uint8_t { kScalar, kVector, kLoad, kStore, kPipeCount };

struct Instruction {
  Pipe pipe;
  uint32_t number;  // counts from 1 within the pipe
  const char* name;
  const uint32_t* finished;  // for each pipe, its last instruction that is known to be over
};
extern Instruction current;

void reset_pipes();
uint32_t issued(Pipe pipe);
void issue(Pipe pipe, const char* name);
// Whether an earlier instruction is certain to be over when the current one starts.
inline bool has_finished(Pipe pipe, uint32_t number) { return current.finished[pipe] >= number; }
const char* pipe_name(Pipe pipe);
void barrier(Pipe pipe);
// A barrier that the kernel has written. A test can have those of one line left out.
void written_barrier(Pipe pipe, const char* file, int line);
int32_t unused_event_id(Pipe from, Pipe to);
void set_flag(Pipe from, Pipe to, int32_t id);
void wait_flag(Pipe from, Pipe to, int32_t id);
void check_no_flag_is_left();

// buffers.cpp

enum class Position { VECIN, VECOUT, VECCALC };

struct UbRef {
  int32_t buffer = -1;
  uint32_t lease = 0;  // which AllocTensor of the buffer this came from
  uint64_t address = 0;
};

// A2/A3 have 192 KiB, of which the API keeps 8 for itself. The 950 has more.
constexpr uint32_t kUbBytes = 184 * 1024;

void reset_buffers();
UbRef init_buffer(Position position, uint32_t bytes);
int32_t init_queue(Position position, int32_t depth, uint32_t buffers, uint32_t bytes);
UbRef alloc_tensor(int32_t queue);
void enqueue(int32_t queue, UbRef tensor);
UbRef dequeue(int32_t queue);
void free_tensor(int32_t queue, UbRef tensor);
void drain_queues();
void check_buffer_access(UbRef tensor, uint64_t offset, uint32_t bytes);
Position position_of(UbRef tensor);

// unified_buffer.cpp

void reset_unified_buffer();
void check_aligned(UbRef tensor);
// `in_place` marks a source that coincides with the instruction's destination.
void read_ub(UbRef tensor, uint64_t offset, uint32_t bytes, void* out, bool in_place = false);
void write_ub(UbRef tensor, uint64_t offset, uint32_t bytes, const void* data);
void clobber_ub(UbRef tensor, uint64_t offset, uint32_t bytes);
void read_scalar(UbRef tensor, uint32_t bytes, void* out);
void write_scalar(UbRef tensor, uint32_t bytes, const void* data);

// global_memory.cpp

struct GmRef {
  uintptr_t address = 0;
  uintptr_t begin = 0;  // as declared to SetGlobalBuffer
  uintptr_t end = 0;
};

struct CopyShape {
  uint32_t element_bytes;
  uint32_t block_count;
  uint32_t block_bytes;
  uint64_t gm_gap_bytes;
  uint64_t ub_gap_blocks;
  uint32_t left_padding = 0, right_padding = 0;  // in bytes
  const void* padding_value = nullptr;
};

void reset_global_memory();
void declare_tensor(const void* data, uint64_t bytes, bool is_output);
void copy_in(UbRef dst, GmRef src, const CopyShape& shape);
void copy_out(GmRef dst, UbRef src, const CopyShape& shape);
// The scalar unit's path, through its core's data cache.
void read_cached(GmRef src, uint32_t bytes, void* out);
void write_cached(GmRef dst, uint32_t bytes, const void* data);
void clean_data_cache();
void check_data_cache_is_clean();

// vector_unit.cpp

enum class Reduction { SUM, MAX, MIN };
enum class Comparison { LT, GT, EQ, LE, GE, NE };

extern bool integers_wrap;

struct Operand {
  UbRef tensor;
  uint32_t element_bytes = 0;  // 0 for an absent source
  uint32_t block_stride = 1;
  uint32_t repeat_stride = 8;
};

// Computes `lanes` results from one repeat of each source, packed without gaps.
using LaneFunction = void (*)(void* dst, const void* a, const void* b, const void* scalar,
                              uint32_t lanes);

struct Elementwise {
  const char* name;
  LaneFunction function;
  Operand dst;
  Operand a = {};
  Operand b = {};
  const void* scalar = nullptr;
};

void run_strided(const Elementwise& instruction, uint64_t mask, int64_t repeats);
void run_contiguous(Elementwise instruction, int64_t count);
// A sum has the order of a binary tree. Of equal values, the first gives the index.
void reduce(Reduction kind, bool gives_index, UbRef dst, int32_t dst_stride, const Operand& src,
            int32_t mask, int32_t repeats);
void broadcast_to_blocks(const Operand& dst, UbRef src, uint32_t repeats);
// In these two, `scalar` stands in for an absent `b`.
void compare_words(const char* name, UbRef dst, UbRef a, const Operand& b, uint32_t scalar,
                   bool are_floats, Comparison comparison, uint32_t count);
void select_words(UbRef dst, UbRef bits, UbRef a, const Operand& b, uint32_t scalar,
                  uint32_t count);
// Keeps the elements that `bits` marks, or else one of the vendor's patterns. Returns their number.
uint64_t compact(UbRef dst, const Operand& src, const Operand& bits, uint32_t pattern,
                 uint64_t lanes, uint32_t repeats);
void gather(UbRef dst, UbRef src, UbRef offsets, uint32_t base, uint32_t element_bytes,
            uint32_t count);

}  // namespace host_model
