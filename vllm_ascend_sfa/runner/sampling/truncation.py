"""Min-p, top-k and top-p, in place."""

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.states import SamplingStates

from vllm_ascend_sfa.runner.indexing import arange_like
from vllm_ascend_sfa.runner.sampling.tiles import ORDERED_VALUE_BYTES, row_tiles

_BLOCK = 256


def apply_min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    threshold = logits.amax(dim=1) + min_p[expanded_idx_mapping].log()
    logits.masked_fill_(logits < threshold.unsqueeze(1), -torch.inf)


def apply_top_k_top_p(
    states: SamplingStates, logits: Tensor, expanded_idx_mapping: Tensor, idx_mapping_np: np.ndarray
) -> Tensor:
    top_k, top_p, _ = states.get_top_k_top_p(expanded_idx_mapping, idx_mapping_np, logits.shape[1])
    keep_top_tokens(states, logits, idx_mapping_np, top_k, top_p)
    return logits


def keep_top_tokens(
    states: SamplingStates,
    logits: Tensor,
    idx_mapping_np: np.ndarray,
    top_k: Tensor | None,
    top_p: Tensor | None,
) -> None:
    """Keep each row's `top_k` largest logits, and of those the fewest whose mass reaches `top_p`.

    Ties at the cut go to the lowest token ids. Leaving them to `topk` would make a seeded request
    depend on the largest `top_k` in its batch.
    """
    if top_k is None and top_p is None:
        return
    vocab_size = logits.shape[1]
    host_k = np.minimum(states.top_k.np[idx_mapping_np], vocab_size)
    is_truncated = (host_k < vocab_size) | (states.top_p.np[idx_mapping_np] < 1)
    # Only top-p without top-k needs the whole vocabulary in order.
    width = int(host_k[is_truncated].max(initial=1))
    for rows in row_tiles(len(logits), width * ORDERED_VALUE_BYTES, logits.device):
        k, p = (None if limit is None else limit[rows].unsqueeze(1) for limit in (top_k, top_p))
        _truncate(logits[rows], width, k, p)


def _truncate(logits: Tensor, width: int, top_k: Tensor | None, top_p: Tensor | None) -> None:
    vocab_size = logits.shape[1]
    if width < vocab_size:
        largest = logits.topk(width, dim=1).values
    else:  # Only a 950 turns a top-k of everything into a sort by itself.
        largest = logits.sort(dim=1, descending=True).values

    token_ids = torch.arange(vocab_size, dtype=torch.int32, device=logits.device)
    num_kept = token_ids.new_full((len(logits), 1), vocab_size) if top_k is None else top_k
    if top_p is not None:
        candidates = largest
        if top_k is not None:
            candidates = largest.masked_fill(token_ids[:width] >= top_k, -torch.inf)
        nucleus = _first_reaching(candidates.softmax(dim=1), top_p) + 1
        num_kept = torch.where(top_p < 1, torch.minimum(nucleus, num_kept), num_kept)

    cut = largest.gather(1, num_kept.clamp(max=width).long() - 1)
    cut.masked_fill_(num_kept >= vocab_size, -torch.inf)
    num_ties_kept = num_kept - (largest > cut).sum(dim=1, keepdim=True, dtype=torch.int32)
    is_tied = logits == cut
    last_kept = _first_reaching(is_tied.float(), num_ties_kept.float())
    is_surplus = is_tied.logical_and_(token_ids > last_kept)
    logits.masked_fill_(is_surplus.logical_or_(logits < cut), -torch.inf)


def _first_reaching(weights: Tensor, target: Tensor) -> Tensor:
    """The column at which each row's running sum reaches `target`, or one beyond the row.

    A2 and A3 have no quick running sum along a long row. So blocks are totalled, and running
    sums cross only the totals and the one block in which the target is reached.
    """
    if weights.shape[1] <= _BLOCK:
        return (weights.cumsum(dim=1) < target).sum(dim=1, keepdim=True, dtype=torch.int32)
    if spare := -weights.shape[1] % _BLOCK:
        weights = torch.nn.functional.pad(weights, (0, spare))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    running = blocks.sum(dim=2)[:, :-1].cumsum(dim=1)
    is_passed = running < target
    block = is_passed.sum(dim=1, keepdim=True, dtype=torch.int32)
    passed = running.mul_(is_passed).amax(dim=1, keepdim=True)
    weights = blocks[arange_like(len(blocks), block), block.squeeze(1)]
    return _first_reaching(weights, target - passed).add_(block * _BLOCK)
