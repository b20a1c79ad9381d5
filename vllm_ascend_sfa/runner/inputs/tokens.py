"""The model's inputs for one step.

`idx_mapping` takes a request's place in the batch to its row in the runner's request state.
The token-wise functions get buffers that `extensions.prepare_inputs` has cut to the padded batch,
and leave the padding as it was.
"""

from functools import lru_cache

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.indexing import arange_like, locate_items, take
from vllm_ascend_sfa.ops.step_inputs import FEED_TOKENS, PLACE_TOKENS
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
    num_reqs = len(idx_mapping)
    last_column = all_token_ids.shape[1] - 1
    computed, prefill_end = take(num_computed_tokens, idx_mapping), take(prefill_len, idx_mapping)
    is_prefilling = computed < prefill_end

    items = arange_like(len(input_ids), query_start_loc)
    owner, offset = locate_items(query_start_loc, num_reqs, items)
    columns = offset.add_(take(computed, owner)).clamp_(max=last_column)
    tokens = all_token_ids[take(idx_mapping, owner), columns]
    is_prompt = (items < query_start_loc[num_reqs]) & take(is_prefilling, owner)
    torch.where(is_prompt, tokens, input_ids, out=input_ids)

    chunk_end = computed + query_start_loc[: num_reqs + 1].diff()
    for distance, upcoming in enumerate(next_prefill_tokens):
        ahead = chunk_end + distance if distance else chunk_end
        tokens = all_token_ids[idx_mapping, ahead.clamp(max=last_column)] * (ahead < prefill_end)
        upcoming[idx_mapping] = torch.where(is_prefilling, tokens, take(upcoming, idx_mapping))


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
    items = arange_like(total_num_logits, cu_num_logits)
    owner, offset = locate_items(cu_num_logits, num_reqs, items)
    return take(idx_mapping, owner), offset


@lru_cache(maxsize=1024)
def _repeated_count(count: int, times: int, device: torch.device) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=device).repeat(times)
