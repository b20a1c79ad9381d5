"""The model's inputs for one step.

`idx_mapping` takes a request's place in the batch to its row in the runner's request state.
The token-wise functions get buffers that `extensions.prepare_inputs` has cut to the padded batch,
and leave the padding as it was.
"""

from functools import lru_cache

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.step_inputs import FEED_PROMPTS, FEED_TOKENS, LIST_LOGITS, PLACE_TOKENS
from vllm_ascend_sfa.runner.operators import step_operators


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    state = all_token_ids, prefill_len, num_computed_tokens
    batch = idx_mapping, query_start_loc, input_ids
    step_operators()[FEED_PROMPTS](*state, *batch, next_prefill_tokens)


def prepare_pos_seq_lens(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    pos: Tensor,
    seq_lens: Tensor,
) -> None:
    step_operators()[PLACE_TOKENS](num_computed_tokens, idx_mapping, query_start_loc, pos, seq_lens)


def skip_dcp_local_seq_lens(*args: object, **kwargs: object) -> None:
    """Neither backend reads the lengths of a rank's shard: the picks say which rows it has."""


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int = 1,
) -> Tensor:
    """Put the last sampled token and the drafts at the end of each decoding request's query.

    Returns the indices of the tokens that need logits.
    """
    assert num_new_sampled_tokens == 1, "only diffusion models sample another number"
    state = last_sampled_tokens.view(-1), draft_tokens, prefill_len
    batch = idx_mapping, query_start_loc, seq_lens, cu_num_logits
    logits_indices = input_ids.new_empty(num_logits, dtype=torch.int64)
    step_operators()[FEED_TOKENS](*state, *batch, input_ids, logits_indices)
    return logits_indices


def expand_idx_mapping(
    idx_mapping: Tensor, total_num_logits: int, cu_num_logits: Tensor, max_expand_len: int
) -> tuple[Tensor, Tensor]:
    """For each row of logits, its request's state row and its place among that request's."""
    num_reqs = len(idx_mapping)
    if total_num_logits == num_reqs * max_expand_len:  # Every request has all its drafts.
        expanded = idx_mapping.unsqueeze(1).repeat(1, max_expand_len).view(-1)
        return expanded, _repeated_count(max_expand_len, num_reqs, idx_mapping.device)
    listed = idx_mapping.new_empty(total_num_logits), cu_num_logits.new_empty(total_num_logits)
    step_operators()[LIST_LOGITS](idx_mapping, cu_num_logits, *listed)
    return listed


@lru_cache(maxsize=1024)
def _repeated_count(count: int, times: int, device: torch.device) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=device).repeat(times)
