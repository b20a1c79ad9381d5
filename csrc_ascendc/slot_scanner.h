// Deals the tokens of a cache write to the cores.
#pragma once

#include "vector_helpers.h"

namespace ascend_sfa {

constexpr uint32_t kBothParities = 2;

// Yields, in token order, the live tokens that this core owns. Unless their rows share 32-byte
// blocks, the cores take turns at short windows of tokens, and each slot is read once.
//
// The vendor does not say what happens when two cores write different bytes of one block. So where
// rows share blocks, each aligned group of 2^kGroupShift slots has one owner. Every core must then
// look at every slot; the vector unit does that, a window at a time, and leaves a bit per 32-bit
// word for the scalar unit to follow.
template <uint32_t kGroupShift>
class SlotScanner {
 public:
  // A `parity` of 0 or 1 leaves out the slots of the other one.
  __aicore__ inline void init(TPipe& pipe, GM_ADDR slots, uint32_t tokens, uint32_t slot_bytes,
                              uint32_t num_slots, bool shares_blocks,
                              uint32_t parity = kBothParities) {
    pipe_ = &pipe;
    num_slots_ = num_slots;
    is_int64_ = slot_bytes == sizeof(int64_t);
    shares_blocks_ = shares_blocks;
    unwanted_parity_ = parity ^ 1;
    total_words_ = is_int64_ ? 2 * tokens : tokens;
    const uint32_t cores = static_cast<uint32_t>(GetBlockNum());
    const uint32_t even_share = (tokens + cores - 1) / cores;
    const uint32_t turn_tokens = even_share < kTurnTokens ? even_share : kTurnTokens;
    full_window_words_ = shares_blocks ? kWindowWords : is_int64_ ? 2 * turn_tokens : turn_tokens;
    slots_.SetGlobalBuffer(reinterpret_cast<__gm__ uint32_t*>(slots), total_words_);
    pipe.InitBuffer(window_buffer_, kWindowWords * sizeof(uint32_t));
    pipe.InitBuffer(owner_buffer_, kWindowWords * sizeof(int32_t));
    pipe.InitBuffer(sign_buffer_, kWindowWords * sizeof(int32_t));
    pipe.InitBuffer(owned_buffer_, kWindowWords / 8);
    window_ = window_buffer_.Get<uint32_t>();
    owned_ = owned_buffer_.Get<uint64_t>();
  }

  __aicore__ inline bool next(uint32_t& token, uint32_t& slot) {
    uint32_t word = 0;
    while (next_owned_word(word)) {
      // Read as unsigned, a negative slot is out of range like any other.
      slot = window_.GetValue(word);
      if (slot < num_slots_ && slot % 2 != unwanted_parity_ &&
          (!is_int64_ || window_.GetValue(word + 1) == 0)) {
        token = is_int64_ ? (window_start_ + word) / 2 : window_start_ + word;
        return true;
      }
    }
    return false;
  }

 private:
  static constexpr uint32_t kWindowWords = 2048;
  static constexpr uint32_t kTurnTokens = kWordsPerRepeat / 2;  // even in int64, 64 bits cover them
  static constexpr uint64_t kLowWordBits = 0x5555555555555555;

  __aicore__ inline bool next_owned_word(uint32_t& word) {
    while (pending_bits_ == 0) {
      if (scanned_words_ >= window_words_ && !load_next_window()) {
        return false;
      }
      pending_bits_ = shares_blocks_ ? owned_.GetValue(scanned_words_ / kWordsPerRepeat)
                                     : ~uint64_t{0} >> (kWordsPerRepeat - window_words_);
      if (is_int64_) {
        pending_bits_ &= kLowWordBits;
      }
      pending_word_ = scanned_words_;
      scanned_words_ += kWordsPerRepeat;
    }
    for (; (pending_bits_ & 1) == 0; pending_bits_ >>= 1) {
      ++pending_word_;
    }
    pending_bits_ >>= 1;
    word = pending_word_++;
    return true;
  }

  // The order of turns shifts from round to round. Otherwise the live stretches of a DCP rank,
  // which recur at a fixed distance, would fall to the same few cores.
  __aicore__ inline uint32_t next_own_window() const {
    constexpr uint32_t kShift = 2;
    const uint32_t cores = static_cast<uint32_t>(GetBlockNum());
    return rounds_ * cores + (static_cast<uint32_t>(GetBlockIdx()) + kShift * rounds_) % cores;
  }

  __aicore__ inline bool load_next_window() {
    const uint32_t start = (shares_blocks_ ? rounds_ : next_own_window()) * full_window_words_;
    if (start >= total_words_) {
      return false;
    }
    ++rounds_;
    const uint32_t remaining = total_words_ - start;
    window_start_ = start;
    window_words_ = remaining < full_window_words_ ? remaining : full_window_words_;
    scanned_words_ = 0;

    const uint32_t bytes = static_cast<uint32_t>(window_words_ * sizeof(uint32_t));
    const DataCopyExtParams copy(1, bytes, 0, 0, 0);
    synchronize<HardEvent::S_MTE2>(*pipe_);
    DataCopyPad(window_, slots_[window_start_], copy, DataCopyPadExtParams<uint32_t>());
    if (shares_blocks_) {
      synchronize<HardEvent::MTE2_V>(*pipe_);
      mark_owned_words();
      synchronize<HardEvent::V_S>(*pipe_);
    } else {
      synchronize<HardEvent::MTE2_S>(*pipe_);
    }
    return true;
  }

  // owner = floor(cores * frac(group * 0.618...)), in 16-bit fixed point. The golden ratio spreads
  // consecutive and strided groups evenly, and A2/A3 have no integer division for a remainder.
  __aicore__ inline void mark_owned_words() {
    constexpr int32_t kGoldenRatio = 40503;
    constexpr uint32_t kFractionBits = 16;
    constexpr uint32_t kGroupBits = 15;  // any more and the product could overflow
    const LocalTensor<int32_t> owner = owner_buffer_.Get<int32_t>();
    const LocalTensor<uint32_t> unsigned_owner = owner_buffer_.Get<uint32_t>();
    const LocalTensor<int32_t> sign = sign_buffer_.Get<int32_t>();
    const int32_t words = static_cast<int32_t>(window_words_);

    // Compares reads whole repeats, so the last one is filled up with "no core".
    const uint32_t padded_words = round_up(window_words_, kWordsPerRepeat);
    Duplicate(owner[padded_words - kWordsPerRepeat], -1, kWordsPerRepeat);
    ShiftRight(sign, window_buffer_.Get<int32_t>(), 31, words);
    PipeBarrier<PIPE_V>();
    ShiftLeft(unsigned_owner, window_, 32 - kGroupBits - kGroupShift, words);
    PipeBarrier<PIPE_V>();
    ShiftRight(unsigned_owner, unsigned_owner, 32 - kGroupBits, words);
    PipeBarrier<PIPE_V>();
    Muls(owner, owner, kGoldenRatio, words);
    PipeBarrier<PIPE_V>();
    ShiftLeft(unsigned_owner, unsigned_owner, 32 - kFractionBits, words);
    PipeBarrier<PIPE_V>();
    ShiftRight(unsigned_owner, unsigned_owner, 32 - kFractionBits, words);
    PipeBarrier<PIPE_V>();
    Muls(owner, owner, static_cast<int32_t>(GetBlockNum()), words);
    PipeBarrier<PIPE_V>();
    ShiftRight(unsigned_owner, unsigned_owner, kFractionBits, words);
    PipeBarrier<PIPE_V>();
    // Under DCP most slots are -1. Left with an owner, they would all queue at one scalar unit.
    Or(as_bits(owner), as_bits(owner), as_bits(sign), 2 * words);
    PipeBarrier<PIPE_V>();
    Compares(owned_buffer_.Get<uint8_t>(), owner, static_cast<int32_t>(GetBlockIdx()), CMPMODE::EQ,
             padded_words);
  }

  TPipe* pipe_ = nullptr;
  GlobalTensor<uint32_t> slots_;
  TBuf<TPosition::VECIN> window_buffer_;
  TBuf<TPosition::VECCALC> owner_buffer_;
  TBuf<TPosition::VECCALC> sign_buffer_;
  TBuf<TPosition::VECCALC> owned_buffer_;
  LocalTensor<uint32_t> window_;
  LocalTensor<uint64_t> owned_;

  uint32_t num_slots_ = 0;
  bool is_int64_ = false;
  bool shares_blocks_ = false;
  uint32_t unwanted_parity_ = 0;
  uint32_t total_words_ = 0;
  uint32_t full_window_words_ = 0;
  uint32_t rounds_ = 0;  // windows loaded so far
  uint32_t window_start_ = 0;
  uint32_t window_words_ = 0;
  uint32_t scanned_words_ = 0;  // within the window
  uint64_t pending_bits_ = 0;   // owned words not yet yielded; bit 0 stands for pending_word_
  uint32_t pending_word_ = 0;
};

}  // namespace ascend_sfa
