"""One awkward step, as each operator meets it.

Its requests are a decode with all its drafts, one with fewer, a chunk in the midst of a prompt, and
a prompt's last token with drafts behind it. The first reaches the longest length.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.cases import EXACT, Inputs, ProbeCase

_STATES, _DRAFTS, _MAX_LEN, _VOCABULARY = 7, 3, 600, 90
_ROWS = (5, 0, 6, 2)
_QUERIES, _LOGITS = (4, 2, 21, 4), (4, 2, 1, 4)
_LENGTHS, _PROMPTS = (_MAX_LEN, 257, 140, 130), (9, 200, 300, 127)
_SAMPLED, _REJECTED = (4, 1, 0, 2), (0, 1, 0, 2)
_REQUESTS, _TOKENS = len(_ROWS), sum(_QUERIES)
_PADDED = _TOKENS + 3


class _Step:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self.rows = self.listed(_ROWS, torch.int64)
        self.starts = self.listed([0, *accumulate(_QUERIES), _TOKENS])
        self.logit_starts = self.listed([0, *accumulate(_LOGITS)])
        self.lengths = self.listed([*_LENGTHS, 0])
        spans = [range(end - count, end) for count, end in zip(_QUERIES, _LENGTHS, strict=True)]
        self.positions = self.listed([at for span in spans for at in span], torch.int64)
        self.computed = self.by_state([span.start for span in spans])
        self.prefill_len = self.by_state(_PROMPTS)
        self.num_sampled, self.num_rejected = self.listed(_SAMPLED), self.listed(_REJECTED)

    def listed(self, values: int | Sequence[int], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device="cpu").to(self._inputs.device)

    def by_state(self, values: Sequence[int]) -> Tensor:
        own = dict(zip(_ROWS, values, strict=True))
        return self.listed([own.get(row, 1) for row in range(_STATES)])

    def drawn(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        """Tokens, pages, or what earlier steps have left in a buffer."""
        generator = self._inputs.generator
        values = torch.randint(
            1, _VOCABULARY, shape, generator=generator, dtype=dtype, device="cpu"
        )
        return values.to(self._inputs.device)

    def wide(self, *shape: int) -> Tensor:
        return self.drawn(*shape, dtype=torch.int64)


def _case(*arguments: Tensor | int | None) -> ProbeCase:
    """Every tensor is compared, so that a write into an input shows too."""
    tensors = [each for each in arguments if isinstance(each, Tensor) and each.numel()]
    originals = [tensor.clone() for tensor in tensors]

    def reset() -> None:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.copy_(original)

    return ProbeCase(arguments, (EXACT,) * len(tensors), lambda _: tensors, reset=reset)


def place_tokens(inputs: Inputs) -> list[ProbeCase]:
    s = _Step(inputs)
    return [_case(s.computed, s.rows, s.starts, s.wide(_PADDED), s.drawn(_STATES))]


def feed_prompts(inputs: Inputs) -> list[ProbeCase]:
    s = _Step(inputs)
    state = s.drawn(_STATES, _MAX_LEN), s.prefill_len, s.computed
    return [_case(*state, s.rows, s.starts, s.drawn(_PADDED), s.drawn(2, _STATES))]


def feed_tokens(inputs: Inputs) -> list[ProbeCase]:
    s = _Step(inputs)

    def case(logit_starts: Tensor, num_logits: int, num_drafts: int) -> ProbeCase:
        state = s.wide(_STATES), s.wide(_STATES, num_drafts), s.prefill_len
        batch = s.rows, s.starts, s.lengths, logit_starts
        return _case(*state, *batch, s.drawn(_PADDED), s.wide(num_logits))

    one_each = s.listed(range(_REQUESTS + 1))
    return [case(s.logit_starts, sum(_LOGITS), _DRAFTS), case(one_each, _REQUESTS, 0)]


def find_slots(inputs: Inputs) -> list[ProbeCase]:
    s, shapes = _Step(inputs), inputs.shapes
    size, dcp_size = shapes.block_size, shapes.dcp_size

    def case(slots: Tensor, *layout: int) -> ProbeCase:
        table = s.drawn(_STATES, -(-_MAX_LEN // (size * dcp_size)))
        table[_ROWS[3], (_PROMPTS[3] - 1) // (size * dcp_size)].zero_()
        rows = s.listed([_ROWS[0], -1, *_ROWS[2:]], torch.int64)
        return _case(table, rows, s.starts, s.positions, slots, *layout)

    shards = [(size, dcp_size, rank, shapes.interleave) for rank in {0, dcp_size - 1}]
    replica = case(s.drawn(_PADDED), size * dcp_size, 1, 0, 1)
    return [replica, *(case(s.wide(_PADDED), *layout) for layout in shards)]


def list_logits(inputs: Inputs) -> list[ProbeCase]:
    s = _Step(inputs)
    return [_case(s.rows, s.logit_starts, s.wide(sum(_LOGITS)), s.drawn(sum(_LOGITS)))]


def read_scored(inputs: Inputs) -> list[ProbeCase]:
    s = _Step(inputs)
    requests = zip(_ROWS, accumulate(_QUERIES), _LOGITS, strict=True)
    logits = [(end - count + at, row, at) for row, end, count in requests for at in range(count)]
    scored, owners, offsets = zip(*logits, strict=True)
    listed = s.listed(scored, torch.int64), s.listed(owners, torch.int64), s.listed(offsets)
    results = s.drawn(len(logits)), s.wide(len(logits))
    return [_case(s.drawn(_PADDED), s.positions, s.prefill_len, *listed, *results)]


def count_drafts(inputs: Inputs) -> list[ProbeCase]:
    s = _Step(inputs)
    # The first request lacks a draft for which it has logits, and the second the reverse.
    drafts = [-1 if at >= 7 - row else 5 for row in range(_STATES) for at in range(_DRAFTS)]
    by_state = s.listed(drafts, torch.int64).view(_STATES, _DRAFTS)
    return [_case(by_state, s.rows, s.logit_starts, s.wide(_REQUESTS), s.wide(_REQUESTS))]


def count_rejected(inputs: Inputs) -> list[ProbeCase]:
    s = _Step(inputs)
    sampled = s.listed([max(count, 1) for count in _SAMPLED])
    return [_case(sampled, s.prefill_len, s.rows, s.lengths, s.logit_starts, s.drawn(_REQUESTS))]


def commit_tokens(inputs: Inputs) -> list[ProbeCase]:
    s = _Step(inputs)

    def case(rows: Tensor, starts: Tensor | None, token_counts: Tensor | None) -> ProbeCase:
        sampled = s.wide(_REQUESTS, _DRAFTS + 1)
        sampled[0, 1:2].copy_(sampled[0, :1])
        total_len = s.by_state([_MAX_LEN - _DRAFTS, 256, 300, 127])
        state = s.computed.clone(), s.wide(_STATES), s.drawn(_STATES, _MAX_LEN), total_len
        return _case(sampled, s.num_sampled, s.num_rejected, rows, starts, *state, token_counts)

    # An earlier pipeline stage has counted the step's tokens, and may have lost a request since.
    earlier_stage = case(s.listed([-1, *_ROWS[1:]], torch.int64), None, None)
    return [case(s.rows, s.starts, s.drawn(_STATES, _VOCABULARY)), earlier_stage]


def begin_drafts(inputs: Inputs) -> list[ProbeCase]:
    s = _Step(inputs)
    target = s.drawn(_TOKENS), s.positions, s.starts, s.lengths, s.rows
    outcome = s.num_sampled, s.num_rejected, s.wide(_STATES), s.drawn(_STATES)
    tokens = s.drawn(_PADDED), s.wide(_PADDED)
    return [
        _case(*target, *outcome, *tokens, s.drawn(_STATES + 1), s.drawn(_STATES), s.wide(_STATES))
    ]


def _draft_buffers(s: _Step) -> tuple[Tensor, Tensor, Tensor]:
    positions = s.listed([_MAX_LEN - 1, 255, 139, 127, 8], torch.int64)
    return s.drawn(len(positions)), positions, s.wide(_STATES)


def narrow_drafts(inputs: Inputs) -> list[ProbeCase]:
    s = _Step(inputs)
    target, batch = (s.lengths, s.num_rejected), (s.drawn(_STATES + 1), s.drawn(_STATES))
    return [_case(s.wide(_REQUESTS, _DRAFTS)[:, 0], *target, *_draft_buffers(s), *batch, _MAX_LEN)]


def advance_drafts(inputs: Inputs) -> list[ProbeCase]:
    s = _Step(inputs)

    def case(step: int) -> ProbeCase:
        numbers = s.listed(step, torch.int64), s.listed(_MAX_LEN)
        drafts = s.wide(_STATES, _DRAFTS)
        return _case(
            s.wide(_REQUESTS), *numbers, drafts, *_draft_buffers(s), s.listed([*_LENGTHS, 0, 0, 0])
        )

    return [case(1), case(_DRAFTS - 1)]
