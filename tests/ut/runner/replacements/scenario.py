"""A seeded random batch in vLLM's own state classes."""

from types import SimpleNamespace

import numpy as np
import torch
from vllm.config.reasoning import ReasoningConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.states import RequestState

CPU = torch.device("cpu")
VOCAB_SIZE = 75  # Leaves the last byte and the last word of a bit set partly used.
MAX_MODEL_LEN = 64
COMMON_TOKENS = 3  # Most text uses so few tokens that bad words and markers occur by chance.


def int32(values):
    return torch.tensor(np.asarray(values), dtype=torch.int32)


def starts_of(lengths):
    return np.concatenate(([0], np.cumsum(lengths)))


def buffer_contents(buffers):
    return buffers.input_ids, buffers.positions, buffers.query_start_loc, buffers.seq_lens


def rejection_sampler(sampler, num_steps):
    config = SimpleNamespace(
        num_speculative_tokens=num_steps,
        rejection_sample_method="standard",
        enable_adaptive_verification=False,
        fly_entropy_threshold=0.3,
        fly_entropy_top_k=3,
    )
    return RejectionSampler(sampler, config, CPU)


def draft_logits_cache(num_reqs, num_steps, vocab_size=VOCAB_SIZE, dtype=torch.float32):
    return DraftLogitsCache(num_reqs, num_steps, vocab_size, dtype=dtype, fill=0.0, device=CPU)


class Scenario:
    """Requests in shuffled state rows. In turn they decode, are mid-prefill, decode and end a
    prefill; some were resumed with output tokens. Odd seeds add draft tokens.

    In a `speculative` batch most requests decode, and most of those have drafts."""

    def __init__(self, seed, num_reqs=8, speculative=False):
        self.seed, self.num_reqs = seed, num_reqs
        self.rng = rng = np.random.default_rng(seed)
        self.num_steps = 3 if speculative else 2 * (seed % 2)
        self.max_reqs = num_reqs + 3
        self.max_tokens = 12 * self.max_reqs

        kind = np.resize([0, 1, 2, 3, 0, 0, 0, 0] if speculative else range(4), num_reqs)
        decodes = kind % 2 == 0
        self.prompt_len = rng.integers(6, 12, num_reqs)
        self.prefill_len = self.prompt_len + rng.integers(0, 2, num_reqs) * 4
        self.total_len = self.prefill_len + decodes * rng.integers(1, 8, num_reqs)
        self.num_logits = 1 + decodes * rng.integers(0, self.num_steps + 1, num_reqs)
        self.num_logits[0] = 1 + self.num_steps
        if speculative:
            self.num_logits[4::2] = 1 + self.num_steps
        self.query_len = np.where(decodes, self.num_logits, rng.integers(1, 5, num_reqs))
        left_over = (kind == 1) * rng.integers(1, 3, num_reqs)
        self.computed = np.where(
            decodes, self.total_len - 1, self.prefill_len - self.query_len - left_over
        )
        self.num_tokens = int(self.query_len.sum())
        self.num_rows = int(self.num_logits.sum())

        self.idx_mapping_np = rng.permutation(self.max_reqs)[:num_reqs]
        self.idx_mapping = torch.tensor(self.idx_mapping_np)
        # Graphs pad the batch with empty requests.
        self.query_start_loc = int32(starts_of([*self.query_len, 0, 0]))
        self.seq_lens = int32([*(self.computed + self.query_len), 0, 0])
        self.cu_num_logits = int32(starts_of(self.num_logits))
        self.states = self._request_states()

    def _request_states(self):
        states = RequestState(
            self.max_reqs, MAX_MODEL_LEN, self.max_tokens, self.num_steps, VOCAB_SIZE, CPU, 2
        )
        states.all_token_ids.gpu.copy_(self.text(self.max_reqs, MAX_MODEL_LEN))
        states.last_sampled_tokens.copy_(self.text(self.max_reqs, 1))
        states.draft_tokens.copy_(self.text(self.max_reqs, self.num_steps))
        states.next_prefill_tokens.fill_(-5)
        states.prompt_len.np[self.idx_mapping_np] = self.prompt_len
        states.prefill_len.np[self.idx_mapping_np] = self.prefill_len
        states.total_len.gpu[self.idx_mapping] = int32(self.total_len)
        states.num_computed_tokens.gpu[self.idx_mapping] = int32(self.computed)
        states.apply_staged_writes()
        return states

    def integers(self, low, high, *shape):
        return int32(self.rng.integers(low, high, shape))

    def text(self, *shape):
        is_rare = self.integers(0, 8, *shape) == 0
        common = self.integers(0, COMMON_TOKENS, *shape)
        return torch.where(is_rare, self.integers(0, VOCAB_SIZE, *shape), common)

    def distinct_tokens(self, count):
        return self.rng.permutation(VOCAB_SIZE)[:count].tolist()

    def logits(self, num_rows=None, vocab_size=VOCAB_SIZE):
        return torch.tensor(self.rng.normal(0, 2, (num_rows or self.num_rows, vocab_size))).float()

    def positions(self):
        spans = zip(self.computed, self.query_len, strict=True)
        return torch.cat([torch.arange(first, first + length) for first, length in spans])

    def context(self):
        local_pos = np.concatenate([np.arange(count) for count in self.num_logits])
        first_pos = self.computed + self.query_len - self.num_logits
        return LogitsContext(
            expanded_idx_mapping=torch.tensor(self.idx_mapping_np.repeat(self.num_logits)),
            idx_mapping=self.idx_mapping,
            idx_mapping_np=self.idx_mapping_np,
            expanded_local_pos=int32(local_pos),
            input_ids=self.text(self.num_rows),
            pos=torch.tensor(first_pos.repeat(self.num_logits) + local_pos),
            seq_lens_upper_bound_np=self.computed + self.query_len,
        )

    def one_token_batch(self):
        """The sampler's view of a step without drafts."""
        buffers = InputBuffers(self.max_reqs, self.max_tokens, CPU)
        batch = InputBatch.make_dummy(self.num_reqs, self.num_reqs, buffers)
        batch.idx_mapping = batch.expanded_idx_mapping = self.idx_mapping
        batch.idx_mapping_np = self.idx_mapping_np
        batch.seq_lens = self.seq_lens[: self.num_reqs]
        batch.positions = batch.seq_lens.long() - 1
        return batch

    def batch(self):
        """The runner's batch, with two rows and three tokens of graph padding."""
        batch, ctx = self.one_token_batch(), self.context()
        batch.num_tokens, batch.num_tokens_after_padding = self.num_tokens, self.num_tokens + 3
        batch.query_start_loc, batch.seq_lens = self.query_start_loc, self.seq_lens
        batch.input_ids = self.text(batch.num_tokens_after_padding)
        batch.positions = torch.cat((self.positions(), torch.zeros(3, dtype=torch.int64)))
        batch.expanded_idx_mapping = ctx.expanded_idx_mapping
        batch.expanded_local_pos = ctx.expanded_local_pos
        batch.cu_num_logits, batch.cu_num_logits_np = self.cu_num_logits, starts_of(self.num_logits)
        first_rows = self.query_len.cumsum() - self.num_logits
        batch.logits_indices = torch.tensor(first_rows.repeat(self.num_logits))
        batch.logits_indices += ctx.expanded_local_pos
        return batch

    def draft_buffers(self):
        """A speculator's input buffers, full of what earlier steps left."""
        buffers = InputBuffers(self.max_reqs, self.max_tokens, CPU)
        for buffer in buffer_contents(buffers):
            buffer.copy_(self.integers(MAX_MODEL_LEN - 4, MAX_MODEL_LEN + 1, len(buffer)))
        return buffers

    def sampler(self, options, markers=None, **settings):
        """A sampler whose requests take the entries of `options` in turn.

        Each state row first serves another request, which leaves its lists behind.
        """
        reasoning = None
        if markers:
            reasoning = ReasoningConfig()
            reasoning._reasoning_start_token_ids = markers["start"]
            reasoning._natural_reasoning_end_token_ids = markers["natural_end"]
            reasoning._reasoning_end_token_ids = markers["forced_end"]
        config = SimpleNamespace(reasoning_config=reasoning)
        sampler = Sampler(config, self.max_reqs, VOCAB_SIZE, CPU, self.states, **settings)
        for shift in (1, 0):
            for place, row in enumerate(self.idx_mapping_np.tolist()):
                seed = int(self.rng.integers(-(2**63), 2**63))
                params = SamplingParams(seed=seed, **options[(place + shift) % len(options)])
                sampler.add_request(row, params)
            sampler.apply_staged_writes()
        return sampler
