// Finds the cache rows of those of a token's picks that this DCP rank owns.
#pragma once

#include "vector_helpers.h"

namespace ascend_sfa {

struct ShardShape {
  int32_t top_k, columns, block_size, dcp_size, interleave, rank;
};

class ShardSlots {
 public:
  static constexpr uint32_t kMaxPicks = 2048;
  static constexpr uint32_t kMaxColumns = 8192;

  __aicore__ inline void init(TPipe& pipe, const ShardShape& shape) {
    pipe_ = &pipe;
    shape_ = shape;
    pipe.InitBuffer(buffer_, (5 * kMaxPicks + kMaxColumns) * sizeof(int32_t) + kMaxPicks / 8);
    positions_ = buffer_.Get<int32_t>();
    runs_ = positions_[kMaxPicks];
    turns_ = runs_[kMaxPicks];
    owners_ = turns_[kMaxPicks];
    wide_ = owners_[kMaxPicks].ReinterpretCast<float>();
    table_ = owners_[2 * kMaxPicks];
    owned_ = table_[kMaxColumns].ReinterpretCast<uint8_t>();
    // A comparison reads whole repeats, and so past the picks.
    Duplicate(owners_, int32_t{-1}, kMaxPicks);
  }

  // Returns how many there are.
  __aicore__ inline int32_t find(const GlobalTensor<int32_t>& picks) {
    synchronize<HardEvent::V_MTE2>(*pipe_);
    load(positions_, picks, shape_.top_k);
    synchronize<HardEvent::MTE3_V>(*pipe_);
    synchronize<HardEvent::MTE2_V>(*pipe_);
    synchronize<HardEvent::S_V>(*pipe_);
    PipeBarrier<PIPE_V>();
    return keep_own_positions();
  }

  // After this, `slot` gives the rows of the `count` picks that were found, in their order.
  __aicore__ inline void locate(int32_t count, const GlobalTensor<int32_t>& table) {
    load(table_, table, shape_.columns);
    synchronize<HardEvent::MTE2_V>(*pipe_);
    look_up_blocks(count);
    synchronize<HardEvent::V_S>(*pipe_);
  }

  __aicore__ inline uint64_t slot(int32_t row) const {
    return static_cast<uint64_t>(runs_.GetValue(static_cast<uint32_t>(row)));
  }

  // Writes 0, 1, ... count - 1 and then -1.
  __aicore__ inline void write_places(int32_t count, const GlobalTensor<int32_t>& places) {
    const int32_t top_k = shape_.top_k;
    const LocalTensor<int32_t> excess = wide_.ReinterpretCast<int32_t>();
    synchronize<HardEvent::MTE3_V>(*pipe_);
    PipeBarrier<PIPE_V>();
    CreateVecIndex(turns_, int32_t{0}, static_cast<uint32_t>(top_k));
    CreateVecIndex(excess, 1 - count, static_cast<uint32_t>(top_k));
    PipeBarrier<PIPE_V>();
    Maxs(excess, excess, int32_t{0}, top_k);
    PipeBarrier<PIPE_V>();
    add_multiple(turns_, excess, -top_k, top_k);
    Maxs(turns_, turns_, int32_t{-1}, top_k);
    synchronize<HardEvent::V_MTE3>(*pipe_);
    DataCopyPad(places, turns_, whole(top_k));
  }

 private:
  __aicore__ static inline DataCopyExtParams whole(int32_t words) {
    return DataCopyExtParams(1, static_cast<uint32_t>(words) * sizeof(int32_t), 0, 0, 0);
  }

  __aicore__ static inline void load(const LocalTensor<int32_t>& dst,
                                     const GlobalTensor<int32_t>& src, int32_t words) {
    DataCopyPad(dst, src, whole(words), DataCopyPadExtParams<int32_t>());
  }

  // Runs of `interleave` positions are dealt to the ranks in turn. Leaves the rank's own positions
  // in `turns_`, counted within its shard.
  __aicore__ inline int32_t keep_own_positions() {
    const int32_t top_k = shape_.top_k;
    const LocalTensor<int32_t> scratch = wide_.ReinterpretCast<int32_t>();
    divide(runs_, positions_, shape_.interleave, top_k);
    divide(turns_, runs_, shape_.dcp_size, top_k);
    // Pick -1 gets owner -1.
    Mins(scratch, positions_, int32_t{0}, top_k);
    Adds(owners_, runs_, int32_t{0}, top_k);
    PipeBarrier<PIPE_V>();
    Sub(scratch, scratch, turns_, top_k);
    Sub(runs_, turns_, runs_, top_k);
    PipeBarrier<PIPE_V>();
    add_multiple(owners_, scratch, shape_.dcp_size, top_k);
    add_multiple(positions_, runs_, shape_.interleave, top_k);
    Compares(owned_, owners_, shape_.rank, CMPMODE::EQ,
             round_up(static_cast<uint32_t>(top_k), kWordsPerRepeat));
    PipeBarrier<PIPE_V>();
    uint64_t count = 0;
    GatherMask(turns_, positions_, owned_.ReinterpretCast<uint32_t>(), true,
               static_cast<uint32_t>(top_k), GatherMaskParams(1, 1, 0, 0), count);
    PipeBarrier<PIPE_V>();
    return static_cast<int32_t>(count);
  }

  // From the positions in `turns_` to cache rows in `runs_`.
  __aicore__ inline void look_up_blocks(int32_t count) {
    const LocalTensor<int32_t> pages = positions_, scratch = wide_.ReinterpretCast<int32_t>();
    divide(pages, turns_, shape_.block_size, count);
    Mins(scratch, pages, shape_.columns - 1, count);
    PipeBarrier<PIPE_V>();
    Muls(scratch, scratch, static_cast<int32_t>(sizeof(int32_t)), count);
    PipeBarrier<PIPE_V>();
    Gather(runs_, table_, scratch.ReinterpretCast<uint32_t>(), 0, static_cast<uint32_t>(count));
    PipeBarrier<PIPE_V>();
    Sub(runs_, runs_, pages, count);
    PipeBarrier<PIPE_V>();
    Muls(runs_, runs_, shape_.block_size, count);
    PipeBarrier<PIPE_V>();
    Add(runs_, runs_, turns_, count);
  }

  // Rounds down. There is no integer division, but the middle of a dividend's unit step is far
  // enough from the next quotient for two roundings in fp32, while dividends are below 2^22.
  __aicore__ inline void divide(const LocalTensor<int32_t>& dst, const LocalTensor<int32_t>& src,
                                int32_t divisor, int32_t count) {
    Cast(wide_, src, RoundMode::CAST_RINT, static_cast<uint32_t>(count));
    PipeBarrier<PIPE_V>();
    Adds(wide_, wide_, 0.5f, count);
    PipeBarrier<PIPE_V>();
    Muls(wide_, wide_, 1.0f / static_cast<float>(divisor), count);
    PipeBarrier<PIPE_V>();
    Cast(dst, wide_, RoundMode::CAST_FLOOR, static_cast<uint32_t>(count));
    PipeBarrier<PIPE_V>();
  }

  // sum += factor * term, which overwrites the term.
  __aicore__ static inline void add_multiple(const LocalTensor<int32_t>& sum,
                                             const LocalTensor<int32_t>& term, int32_t factor,
                                             int32_t count) {
    Muls(term, term, factor, count);
    PipeBarrier<PIPE_V>();
    Add(sum, sum, term, count);
    PipeBarrier<PIPE_V>();
  }

  TPipe* pipe_;
  ShardShape shape_;
  TBuf<TPosition::VECIN> buffer_;
  LocalTensor<int32_t> positions_, runs_, turns_, owners_, table_;
  LocalTensor<float> wide_;
  LocalTensor<uint8_t> owned_;
};

}  // namespace ascend_sfa
