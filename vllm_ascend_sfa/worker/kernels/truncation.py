"""Min-p, top-k and top-p, in place."""

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.states import SamplingStates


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
    largest = logits.topk(width, dim=1).values

    if top_k is None:
        num_kept = torch.full_like(largest[:, :1], vocab_size, dtype=torch.int32)
    else:
        num_kept = top_k.unsqueeze(1)
    if top_p is not None:
        top_p = top_p.unsqueeze(1)
        rank = torch.arange(width, dtype=torch.int32, device=logits.device)
        mass = largest.masked_fill(rank >= num_kept, -torch.inf).softmax(dim=1).cumsum_(dim=1)
        nucleus = (mass < top_p).sum(dim=1, keepdim=True, dtype=torch.int32) + 1
        num_kept = torch.where(top_p < 1, torch.minimum(nucleus, num_kept), num_kept)

    cut = largest.gather(1, num_kept.clamp(max=width).long() - 1)
    cut.masked_fill_(num_kept >= vocab_size, -torch.inf)
    num_ties_kept = num_kept - (largest > cut).sum(dim=1, keepdim=True, dtype=torch.int32)
    is_tied = logits == cut
    is_surplus = is_tied.logical_and_(is_tied.cumsum(dim=1, dtype=torch.int32) > num_ties_kept)
    logits.masked_fill_(is_surplus.logical_or_(logits < cut), -torch.inf)
