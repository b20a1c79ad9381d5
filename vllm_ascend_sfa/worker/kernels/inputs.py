"""The model's inputs for one step.

`idx_mapping` takes a request's place in the batch to its row in the runner's request state.
vLLM passes whole buffers and keeps the token count on the device, so the token-wise functions
pass over the whole buffer and leave the part beyond the batch as it was.
"""

import torch
from torch import Tensor

from .indexing import arange_like, locate_items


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
    computed, prefill_end = num_computed_tokens[idx_mapping], prefill_len[idx_mapping]
    is_prefilling = computed < prefill_end

    owner, offset, in_batch = locate_items(query_start_loc, num_reqs, len(input_ids))
    tokens = all_token_ids[idx_mapping[owner], (computed[owner] + offset).clamp_(max=last_column)]
    torch.where(in_batch & is_prefilling[owner], tokens, input_ids, out=input_ids)

    chunk_end = computed + query_start_loc[: num_reqs + 1].diff()
    ahead = chunk_end + arange_like(len(next_prefill_tokens), chunk_end).unsqueeze(1)
    upcoming = all_token_ids[idx_mapping, ahead.clamp(max=last_column)] * (ahead < prefill_end)
    next_prefill_tokens[:, idx_mapping] = torch.where(
        is_prefilling, upcoming, next_prefill_tokens[:, idx_mapping]
    )


def prepare_pos_seq_lens(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    pos: Tensor,
    seq_lens: Tensor,
) -> None:
    num_reqs = len(idx_mapping)
    computed = num_computed_tokens[idx_mapping]
    torch.add(computed, query_start_loc[: num_reqs + 1].diff(), out=seq_lens[:num_reqs])
    seq_lens[num_reqs:].zero_()

    owner, offset, in_batch = locate_items(query_start_loc, num_reqs, len(pos))
    torch.where(in_batch, (computed[owner] + offset).to(pos.dtype), pos, out=pos)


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
    cycle = dcp_size * cp_interleave
    in_last_cycle = (lengths % cycle - dcp_rank * cp_interleave).clamp_(0, cp_interleave)
    dcp_local_seq_lens[:num_reqs] = in_last_cycle.add_(lengths // cycle, alpha=cp_interleave)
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
    num_generated = seq_lens[:num_reqs] - prefill_len[idx_mapping]
    tokens = last_sampled_tokens.view(-1)[idx_mapping]

    if num_logits == num_reqs and num_new_sampled_tokens == 1:
        logits_indices = query_end.long() - 1
        is_generated = num_generated > 0
    else:
        owner, offset, _ = locate_items(cu_num_logits, num_reqs, num_logits)
        count = cu_num_logits[: num_reqs + 1].diff()[owner]
        logits_indices = (query_end[owner] - count + offset).long()
        draft = offset - num_new_sampled_tokens
        is_draft = draft >= 0
        # The slot before the drafts can still hold the prompt's last token.
        is_generated = num_generated[owner] >= torch.where(is_draft, 1, count)
        drafts = draft_tokens[idx_mapping[owner], draft.clamp(min=0)]
        tokens = torch.where(is_draft, drafts, tokens[owner])

    input_ids[logits_indices] = torch.where(
        is_generated, tokens.to(input_ids.dtype), input_ids[logits_indices]
    )
    return logits_indices


def expand_idx_mapping(
    idx_mapping: Tensor, total_num_logits: int, cu_num_logits: Tensor, max_expand_len: int
) -> tuple[Tensor, Tensor]:
    owner, offset, _ = locate_items(cu_num_logits, len(idx_mapping), total_num_logits)
    return idx_mapping[owner], offset.int()
