"""Advance the runner's per-request state after a step."""

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.indexing import store_where
from vllm_ascend_sfa.ops.step_inputs import COMMIT_TOKENS, COUNT_REJECTED
from vllm_ascend_sfa.runner.operators import step_operators


def get_num_sampled_and_rejected(
    num_sampled: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
) -> tuple[Tensor, Tensor]:
    num_rejected = torch.empty_like(num_sampled)
    batch = idx_mapping, seq_lens, cu_num_logits
    step_operators()[COUNT_REJECTED](num_sampled, prefill_len, *batch, num_rejected)
    return num_sampled, num_rejected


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
    step = sampled_tokens, num_sampled, num_rejected, idx_mapping, query_start_loc
    state = num_computed_tokens, last_sampled_tokens.view(-1), all_token_ids, total_len
    step_operators()[COMMIT_TOKENS](*step, *state, output_bin_counts)
    if draft_tokens is not None:  # from the last pipeline stage
        assert draft_tokens_out is not None
        is_live = (idx_mapping >= 0).unsqueeze(1)
        store_where(draft_tokens_out, (idx_mapping.clamp(min=0),), draft_tokens, is_live)


def post_update_num_computed_tokens(
    idx_mapping: Tensor, num_computed_tokens: Tensor, query_start_loc: Tensor
) -> None:
    query_len = query_start_loc[: len(idx_mapping) + 1].diff()
    num_computed_tokens.index_put_((idx_mapping,), query_len, accumulate=True)
