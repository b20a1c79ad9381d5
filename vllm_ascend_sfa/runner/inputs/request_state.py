"""Advance the runner's per-request state after a step."""

import torch
from torch import Tensor

from vllm_ascend_sfa.runner.indexing import arange_like, store_where, take


def get_num_sampled_and_rejected(
    num_sampled: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
) -> tuple[Tensor, Tensor]:
    num_reqs = len(idx_mapping)
    is_mid_prefill = seq_lens[:num_reqs] < take(prefill_len, idx_mapping)
    num_rejected = cu_num_logits[: num_reqs + 1].diff() - num_sampled
    return num_sampled.masked_fill_(is_mid_prefill, 0), num_rejected.masked_fill_(is_mid_prefill, 0)


def post_update(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None = None,
    draft_tokens_out: Tensor | None = None,
) -> None:
    """Commit the sampled tokens. A request mapped to -1 has left the pipeline and is skipped."""
    is_live = idx_mapping >= 0
    reqs = idx_mapping.clamp(min=0)
    count = (num_sampled * is_live).unsqueeze(1)
    offsets = arange_like(sampled_tokens.shape[1], count)
    is_sampled = offsets < count
    rows = reqs.unsqueeze(1).expand_as(is_sampled)

    columns = take(total_len, reqs).unsqueeze(1) + offsets
    max_len = all_token_ids.shape[1]
    fits = is_sampled & (columns < max_len)
    store_where(all_token_ids, (rows, columns.clamp_(max=max_len - 1)), sampled_tokens, fits)
    last = sampled_tokens
    if sampled_tokens.shape[1] > 1:
        last = sampled_tokens.gather(1, (count - 1).clamp_(min=0).long())
    store_where(last_sampled_tokens, (reqs,), last, is_sampled[:, :1])
    total_len.index_put_((reqs,), count.view(-1), accumulate=True)

    if output_bin_counts is not None:
        bins = sampled_tokens.clamp(0, output_bin_counts.shape[1] - 1)
        increments = is_sampled.to(output_bin_counts.dtype)
        output_bin_counts.index_put_((rows, bins), increments, accumulate=True)

    if draft_tokens is not None:
        assert draft_tokens_out is not None
        store_where(draft_tokens_out, (reqs,), draft_tokens, is_live.unsqueeze(1))

    query_len = 0 if query_start_loc is None else query_start_loc[: len(reqs) + 1].diff()
    advance = torch.where(is_live, query_len - num_rejected, 0).to(num_computed_tokens.dtype)
    num_computed_tokens.index_put_((reqs,), advance, accumulate=True)


def post_update_num_computed_tokens(
    idx_mapping: Tensor, num_computed_tokens: Tensor, query_start_loc: Tensor
) -> None:
    query_len = query_start_loc[: len(idx_mapping) + 1].diff()
    num_computed_tokens.index_put_((idx_mapping,), query_len, accumulate=True)
