// HCCL's calls are traced and ordered. The shadow moves their data over gloo.
#include <cstdio>

#include "dry.h"

namespace dry {
namespace {
struct Group {
  uint32_t ranks, rank, buffer_mb, collectives = 0;
};

// The start of HcclCommConfig.
struct Config {
  char reserved[24];
  uint32_t buffer_mb;
};
constexpr uint32_t kNotSet = 0xffffffff;

// HcclSendRecvItem.
struct Transfer {
  int receives;
  void* buffer;
  uint64_t count;
  int dtype;
  uint32_t peer;
};

uint32_t default_buffer_mb() { return getenv("HCCL_BUFFSIZE") ? atoi(getenv("HCCL_BUFFSIZE")) : 200; }

const Group* group_named(const char* name) { return reinterpret_cast<Group*>(strtoull(name + 5, nullptr, 16)); }

// By HcclDataType.
size_t bytes_of(uint64_t count, int dtype) {
  constexpr size_t sizes[] = {1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2, 16};
  return count * (dtype <= 12 ? sizes[dtype] : 1);
}

std::string described(const char* name, size_t sent, size_t received, uint32_t ranks) {
  return std::string("hccl ") + name + " sent=" + std::to_string(sent) + " received=" + std::to_string(received) +
         " ranks=" + std::to_string(ranks);
}

int exchange(const char* name, const void* from, size_t sent, void* to, size_t received, Group* group, Stream stream) {
  ++group->collectives;
  const std::string work = described(name, sent, received, group->ranks);
  trace(work);
  return enqueue(stream, work, {reading(from, sent), writing(to, received)}) ? 1 : 0;  // HCCL_E_PARA
}

size_t extent(const uint64_t* counts, const uint64_t* offsets, int dtype, const Group* group) {
  uint64_t end = 0;
  for (uint32_t rank = 0; rank < group->ranks; ++rank) end = std::max(end, offsets[rank] + counts[rank]);
  return bytes_of(end, dtype);
}
}  // namespace

extern "C" {
int HcclCommInitRootInfo(uint32_t ranks, void*, uint32_t rank, Group** group) {
  *group = new Group{ranks, rank, default_buffer_mb()};
  return wait_on_host("hccl Init ranks=" + std::to_string(ranks)) ? 1 : 0;
}
int HcclCommInitRootInfoConfig(uint32_t ranks, void* root, uint32_t rank, const Config* config, Group** group) {
  const int error = HcclCommInitRootInfo(ranks, root, rank, group);
  if (config->buffer_mb != kNotSet) (*group)->buffer_mb = config->buffer_mb;
  return error;
}
uint32_t HcclGetCommConfigCapability() { return 8; }
int HcclGetCommName(Group* group, char* name) { return sprintf(name, "group%p", static_cast<void*>(group)), 0; }
uint32_t dry_buffer_mb(const char* name) { return group_named(name)->buffer_mb; }
uint32_t dry_collectives(const char* name) { return group_named(name)->collectives; }
// For a kernel that moves data between ranks by itself.
void dry_trace_exchange(const char* name, size_t bytes, uint32_t ranks) { trace(described(name, bytes, bytes, ranks)); }
int HcclGetCommAsyncError(Group*, int* error) { return *error = 0; }

int HcclAllReduce(void* from, void* to, uint64_t count, int dtype, int, Group* group, Stream stream) {
  return exchange("AllReduce", from, bytes_of(count, dtype), to, bytes_of(count, dtype), group, stream);
}
int HcclReduceScatter(void* from, void* to, uint64_t count, int dtype, int, Group* group, Stream stream) {
  return exchange("ReduceScatter", from, bytes_of(count, dtype) * group->ranks, to, bytes_of(count, dtype), group, stream);
}
int HcclAllGather(void* from, void* to, uint64_t count, int dtype, Group* group, Stream stream) {
  return exchange("AllGather", from, bytes_of(count, dtype), to, bytes_of(count, dtype) * group->ranks, group, stream);
}
int HcclAlltoAll(void* from, uint64_t count, int dtype, void* to, uint64_t, int, Group* group, Stream stream) {
  const size_t bytes = bytes_of(count, dtype) * group->ranks;
  return exchange("AlltoAll", from, bytes, to, bytes, group, stream);
}
int HcclAlltoAllV(void* from, uint64_t* sent, uint64_t* sent_at, int dtype, void* to, uint64_t* received,
                  uint64_t* received_at, int, Group* group, Stream stream) {
  return exchange("AlltoAllV", from, extent(sent, sent_at, dtype, group), to, extent(received, received_at, dtype, group),
                  group, stream);
}
int HcclBroadcast(void* buffer, uint64_t count, int dtype, uint32_t root, Group* group, Stream stream) {
  const size_t bytes = bytes_of(count, dtype), sent = group->rank == root ? bytes : 0;
  return exchange("Broadcast", buffer, sent, buffer, bytes - sent, group, stream);
}
int HcclSend(void* from, uint64_t count, int dtype, uint32_t, Group* group, Stream stream) {
  return exchange("Send", from, bytes_of(count, dtype), nullptr, 0, group, stream);
}
int HcclRecv(void* to, uint64_t count, int dtype, uint32_t, Group* group, Stream stream) {
  return exchange("Recv", nullptr, 0, to, bytes_of(count, dtype), group, stream);
}
int HcclBatchSendRecv(const Transfer* transfers, uint32_t count, Group* group, Stream stream) {
  for (const Transfer* each = transfers; each < transfers + count; ++each) {
    const auto transfer = each->receives ? HcclRecv : HcclSend;
    if (int error = transfer(each->buffer, each->count, each->dtype, each->peer, group, stream)) return error;
  }
  return 0;
}
}
}  // namespace dry
