// What the real binding calls in place of the compiled AscendC kernels. The shadow then runs their
// source on the host model.
#include <stdexcept>

#include "cann/access.h"
#include "launch.h"

extern "C" const char* aclGetRecentErrMsg();

namespace {
void launch(const char* kernel, void* stream, const std::vector<dry::Access>& inputs) {
  if (dry_launch_ascendc(kernel, dry::Stream(stream), inputs)) throw std::runtime_error(aclGetRecentErrMsg());
}

dry::Access rows(const uint8_t* first, size_t row_bytes, ascend_sfa::WriteShape shape) {
  return dry::reading(first, row_bytes * shape.num_tokens);
}
}  // namespace

void ascend_sfa::launch_write_indexer_c8(uint32_t, void* stream, uint8_t* key, uint8_t* slots, uint8_t*, uint8_t*,
                                         WriteShape shape) {
  launch("write_indexer_c8", stream, {rows(key, 2 * kTileWidth, shape), rows(slots, 4 * shape.words_per_slot, shape)});
}

void ascend_sfa::launch_write_main_c8(uint32_t, void* stream, uint8_t* latent, uint8_t* rope, uint8_t* slots, uint8_t*,
                                      WriteShape shape) {
  launch("write_main_c8", stream,
         {rows(latent, 2 * kLatentWidth, shape), rows(rope, 2 * kRopeWidth, shape), rows(slots, 4 * shape.words_per_slot, shape)});
}
