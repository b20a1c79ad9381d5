// What the torch binding and the kernels share. Plain C++, so that both compilers read it.
#pragma once

#include <cstdint>

namespace ascend_sfa {

// The unit of alignment in the Unified Buffer (UB), and of ownership in the caches.
constexpr uint32_t kBlockBytes = 32;

// Values that share one scale: a whole indexer key, or a quarter of a latent.
constexpr uint32_t kTileWidth = 128;
constexpr uint32_t kLatentWidth = 512;
constexpr uint32_t kRopeWidth = 64;
constexpr uint32_t kMainRowBytes = 656;

struct WriteShape {
  uint32_t num_tokens;
  uint32_t num_slots;
  uint32_t words_per_slot;  // 1 for int32 slots, 2 for int64
  uint32_t is_bf16;         // otherwise fp16
};

// Both queue one kernel on `stream`. The caches must start on a kBlockBytes boundary.
void launch_write_indexer_c8(uint32_t cores, void* stream, uint8_t* key, uint8_t* slots,
                             uint8_t* key_cache, uint8_t* scale_cache, WriteShape shape);
void launch_write_main_c8(uint32_t cores, void* stream, uint8_t* latent, uint8_t* rope,
                          uint8_t* slots, uint8_t* cache, WriteShape shape);

}  // namespace ascend_sfa
