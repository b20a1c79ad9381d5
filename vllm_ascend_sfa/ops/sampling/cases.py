"""Probe cases of the sampling operators. Every result must be exact."""

import numpy as np
import torch
from torch import Tensor

from vllm_ascend_sfa.ops.cases import EXACT, Inputs, ProbeCase, host_ints
from vllm_ascend_sfa.ops.sampling.arguments import Cuts, Odds
from vllm_ascend_sfa.ops.sampling.kernels import TILE


def keep_top_tokens(inputs: Inputs) -> list[ProbeCase]:
    """Every cut falls among ties, and every mass in the middle of a token's share."""
    vocab_size = inputs.shapes.vocab_size
    # A large vocabulary has more of them than the vendor looks at before it sorts the row.
    ties = min(vocab_size // 2, 3000)
    settings = [
        (1, 1.0),
        (5, 1.0),
        (8, 2.5 / 8),
        (vocab_size, 2.5 / ties),
        (vocab_size, (ties * 2 // 3 + 0.5) / ties),
        (vocab_size, 1.0),
        (5, 0.9),
        (5, 0.9),
    ]
    logits = inputs.host_normal(len(settings), vocab_size).float() - 30
    for row in logits:
        row[_shuffled(inputs, vocab_size)[:ties]] = 2.0
    # Masks can leave fewer tokens than the top-k, or none.
    logits[-2:] = -torch.inf
    logits[-2, [1, -1]] = 0.0
    # CANN's page excludes logits whose exponentials vanish. Masks and low temperatures make them.
    extremes = torch.cat([logits[:1] * 100, logits[-2:]])
    extremes[0, _shuffled(inputs, vocab_size)[:8]] = 400.0
    top_p_alone = [(vocab_size, 4.5 / 8)] * len(extremes)
    return [_cut(inputs, extremes, top_p_alone), _cut(inputs, logits, settings)]


def _cut(inputs: Inputs, logits: Tensor, settings: list[tuple[int, float]]) -> ProbeCase:
    top_k, top_p = zip(*settings, strict=True)
    cuts = Cuts.of(np.array(top_k), np.array(top_p), logits.shape[1])
    tensors = inputs.placed(_host(top_p, torch.float32), host_ints(top_k), logits)
    return ProbeCase((*tensors, cuts), (EXACT,))


def draw_tokens(inputs: Inputs) -> list[ProbeCase]:
    """The noise decides these draws, so any wrong bit of its hash changes them."""
    vocab_size = inputs.shapes.vocab_size
    vocab_size = min(vocab_size, TILE + vocab_size % TILE)
    requests = _host([2, 0, 1, 2, 3, 0], torch.int64)
    logits = inputs.host_normal(len(requests), vocab_size)
    logits[2] = logits[2].round().clamp(max=1)  # A greedy row with ties.
    logits[3, 3:] = -torch.inf
    logits[4] = -torch.inf
    tables = _host([0.7, 0, 1, 2], torch.float32), _seeds(inputs, 4)
    others = inputs.placed(requests, _positions(inputs, len(requests)), *tables)
    return [ProbeCase((each, *others), (EXACT,)) for each in inputs.placed(logits, logits.float())]


def accept_drafts(inputs: Inputs) -> list[ProbeCase]:
    width = 4
    starts = host_ints([0] + [4, 1, 4, 2, 3] * 6).cumsum(0, dtype=torch.int32)
    rows = int(starts[-1])
    # Most drafts are the chosen token, and a few are absent.
    chosen = _shuffled(inputs, rows)
    tokens = chosen.roll(1).int()
    tokens[_shuffled(inputs, rows)[: rows // 4]] = 0
    tokens[_shuffled(inputs, rows)[: rows // 10]] = -1
    chances = _shuffled(inputs, rows).float() * (1.5 / rows)
    odds = Odds(*inputs.placed(chances, _seeds(inputs, rows), _positions(inputs, rows)))
    arguments = *inputs.placed(chosen, tokens, starts), width
    return [ProbeCase((*arguments, each), (EXACT, EXACT)) for each in (None, odds)]


def _host(values: object, dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")


def _shuffled(inputs: Inputs, count: int) -> Tensor:
    return torch.randperm(count, generator=inputs.generator, device="cpu")


def _seeds(inputs: Inputs, count: int) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (count,), generator=inputs.generator, device="cpu")


def _positions(inputs: Inputs, count: int) -> Tensor:
    return torch.randint(2**31, (count,), generator=inputs.generator, device="cpu")
