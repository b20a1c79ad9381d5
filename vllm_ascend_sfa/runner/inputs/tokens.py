"""The model's inputs for one step.

`idx_mapping` takes a request's place in the batch to its row in the runner's request state.
The token-wise functions get buffers that `extensions.prepare_inputs` has cut to the padded batch,
and leave the padding as it was.
"""

import torch
from torch import Tensor

from vllm_ascend_sfa.runner.indexing import arange_like, locate_items, take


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
    num_reqs = len(idx_mapping)
    computed = take(num_computed_tokens, idx_mapping)
    torch.add(computed, query_start_loc[: num_reqs + 1].diff(), out=seq_lens[:num_reqs])
    seq_lens[num_reqs:].zero_()

    if len(pos) == num_reqs:  # Every request has a token, so here each has just one.
        pos.copy_(computed)
        return
    items = arange_like(len(pos), query_start_loc)
    owner, offset = locate_items(query_start_loc, num_reqs, items)
    positions = offset.add_(take(computed, owner)).to(pos.dtype)
    torch.where(items < query_start_loc[num_reqs], positions, pos, out=pos)


def prepare_dcp_local_seq_lens(
    dcp_local_seq_lens: Tensor,
    seq_lens: Tensor,
    num_reqs: int,
    dcp_size: int,
    dcp_rank: int,
    cp_interleave: int,
    *,
    num_reqs_padded: int | None = None,
) -> Tensor:
    lengths = seq_lens[:num_reqs]
    in_whole_cycles = (lengths // (dcp_size * cp_interleave)).mul_(cp_interleave)
    rest = (lengths - in_whole_cycles * dcp_size).sub_(dcp_rank * cp_interleave)
    torch.add(in_whole_cycles, rest.clamp_(0, cp_interleave), out=dcp_local_seq_lens[:num_reqs])
    dcp_local_seq_lens[num_reqs:].zero_()
    return dcp_local_seq_lens[:num_reqs_padded]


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
    num_reqs = len(idx_mapping)
    query_end = query_start_loc[1 : num_reqs + 1]
    num_generated = seq_lens[:num_reqs] - take(prefill_len, idx_mapping)
    tokens = take(last_sampled_tokens.view(-1), idx_mapping)

    if num_logits == num_reqs and num_new_sampled_tokens == 1:
        logits_indices = query_end.long() - 1
        is_generated = num_generated > 0
    else:
        items = arange_like(num_logits, cu_num_logits)
        owner, offset = locate_items(cu_num_logits, num_reqs, items)
        count = take(cu_num_logits[: num_reqs + 1].diff(), owner)
        logits_indices = (take(query_end, owner) - count + offset).long()
        draft = offset - num_new_sampled_tokens
        is_draft = draft >= 0
        # The slot before the drafts can still hold the prompt's last token.
        is_generated = take(num_generated, owner) >= count.masked_fill_(is_draft, 1)
        drafts = draft_tokens[take(idx_mapping, owner), draft.clamp_(min=0)]
        tokens = torch.where(is_draft, drafts, take(tokens, owner))

    input_ids[logits_indices] = torch.where(
        is_generated, tokens.to(input_ids.dtype), take(input_ids, logits_indices)
    )
    return logits_indices


def expand_idx_mapping(
    idx_mapping: Tensor, total_num_logits: int, cu_num_logits: Tensor, max_expand_len: int
) -> tuple[Tensor, Tensor]:
    items = arange_like(total_num_logits, cu_num_logits)
    owner, offset = locate_items(cu_num_logits, len(idx_mapping), items)
    return take(idx_mapping, owner), offset
