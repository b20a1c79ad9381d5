"""Optional reports on the logits: NaN counts and the set of tokens that could be sampled."""

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.output import MAX_COMPACT_SUPPORT

from vllm_ascend_sfa.ops.indexing import arange_like
from vllm_ascend_sfa.runner.sampling.bit_sets import pack_bits


def get_num_nans(logits: Tensor) -> Tensor:
    return logits.isnan().sum(dim=1, dtype=torch.int32)


def compact_sampling_mask(
    logits: Tensor,
    cu_num_logits: Tensor,
    num_sampled_tokens: Tensor,
    max_num_kept: int,
    rows_per_request: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """For each output row: the first ids with a finite logit, all of them as bits, their count."""
    slots = arange_like(rows_per_request, cu_num_logits)
    rows = cu_num_logits[: len(num_sampled_tokens)].unsqueeze(1) + slots
    is_sampled = slots < num_sampled_tokens.unsqueeze(1)
    is_kept = logits.isfinite()[rows.clamp_(max=len(logits) - 1).view(-1)]
    is_kept &= is_sampled.view(-1, 1)

    # The lowest ids have the largest keys, and fp32 holds every id exactly.
    vocab_size = logits.shape[1]
    keys = torch.arange(0, -vocab_size, -1, dtype=torch.float32, device=logits.device)
    width = min(max_num_kept, vocab_size, MAX_COMPACT_SUPPORT)
    token_ids = torch.where(is_kept, keys, -vocab_size).topk(width, dim=1).values.neg_().int()
    packed = pack_bits(is_kept).view(torch.uint8)[:, : -(-vocab_size // 8)]
    return token_ids, packed, is_kept.sum(dim=1, dtype=torch.int32)
