"""The draft model's inputs: its first pass over the target's batch, then one token a request."""

import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

from vllm_ascend_sfa.runner.indexing import arange_like, locate_items, take


def prepare_prefill_inputs(
    last_token_indices: Tensor,
    current_draft_step: Tensor,
    input_buffers: InputBuffers,
    input_batch: InputBatch,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    max_num_reqs: int,
) -> Tensor:
    """Give each of the target's positions the token that follows it.

    Rejected positions stay in the batch, so that the target's attention metadata fits. As in
    vLLM, their token ids and positions are left over from earlier steps.
    """
    num_reqs, num_tokens = input_batch.num_reqs, input_batch.num_tokens
    reqs = input_batch.idx_mapping[:num_reqs]
    starts = input_batch.query_start_loc[: num_reqs + 1]
    last_offset = starts.diff() - num_rejected[:num_reqs] - 1
    next_token = torch.where(
        num_sampled[:num_reqs] > 0, last_sampled.view(-1)[reqs], next_prefill_tokens.view(-1)[reqs]
    )

    owner, offset = locate_items(starts, num_reqs, arange_like(num_tokens, starts))
    num_following = take(last_offset, owner) - offset
    shifted = input_batch.input_ids[:num_tokens].roll(-1)
    tokens = torch.where(num_following == 0, take(next_token, owner), shifted)
    is_kept = num_following >= 0
    _overwrite(input_buffers.input_ids, tokens, is_kept)
    _overwrite(input_buffers.positions, input_batch.positions[:num_tokens], is_kept)

    # A graph also reads the rows beyond the batch, which must be empty requests.
    input_buffers.query_start_loc[:num_reqs] = starts[:-1]
    input_buffers.query_start_loc[num_reqs : max_num_reqs + 1] = starts[-1:]
    input_buffers.seq_lens[:num_reqs] = input_batch.seq_lens[:num_reqs]
    input_buffers.seq_lens[num_reqs:max_num_reqs].zero_()
    last_token_indices[:num_reqs] = starts[:-1] + last_offset
    last_token_indices[num_reqs:max_num_reqs].zero_()
    current_draft_step.zero_()
    return last_token_indices


def prepare_decode_inputs(
    draft_tokens: Tensor,
    draft_tokens_stride: int,
    target_seq_lens: Tensor,
    num_rejected: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    sample_src_positions: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    max_model_len: int,
    max_num_reqs: int,
    BLOCK_SIZE: int,
    ADVANCE_DRAFT_POSITIONS: bool,
) -> None:
    """Takes the kernel's own arguments. Each request's first draft becomes its only token."""
    num_reqs = len(draft_tokens)
    input_ids[:num_reqs] = draft_tokens
    sample_src_positions[:num_reqs].add_(1)
    lengths = target_seq_lens[:num_reqs] - num_rejected[:num_reqs]
    if ADVANCE_DRAFT_POSITIONS:
        positions[:num_reqs].add_(1).clamp_(max=max_model_len - 1)
        lengths.add_(1).clamp_(max=max_model_len)
    seq_lens[:num_reqs] = lengths
    seq_lens[num_reqs:max_num_reqs].zero_()
    torch.arange(max_num_reqs + 1, out=query_start_loc[: max_num_reqs + 1]).clamp_(max=num_reqs)


def update_draft_inputs(
    draft_tokens: Tensor,
    current_draft_step: Tensor,
    hidden_states: Tensor,
    output_draft_tokens: Tensor,
    next_input_hidden_states: Tensor,
    input_buffers: InputBuffers,
    sample_src_positions: Tensor,
    num_reqs: int,
    max_model_len: Tensor,
    num_speculative_steps: int,
    advance_draft_positions: bool = True,
) -> None:
    """Record this step's drafts and, unless it is the last step, feed them to the next.

    One graph serves every draft step, so only the device knows which step this is.
    """
    tokens = draft_tokens[:num_reqs]
    steps = arange_like(output_draft_tokens.shape[1], current_draft_step)
    _overwrite(output_draft_tokens, tokens.unsqueeze(1), steps == current_draft_step)

    has_next_step = current_draft_step < num_speculative_steps - 1
    sample_src_positions[:num_reqs].add_(has_next_step)
    _overwrite(input_buffers.input_ids, tokens, has_next_step)
    _overwrite(next_input_hidden_states, hidden_states[:num_reqs], has_next_step)
    if advance_draft_positions:
        positions = torch.minimum(input_buffers.positions[:num_reqs] + 1, max_model_len - 1)
        _overwrite(input_buffers.positions, positions, has_next_step)
        lengths = torch.minimum(input_buffers.seq_lens[:num_reqs] + 1, max_model_len)
        _overwrite(input_buffers.seq_lens, lengths, has_next_step)


def _overwrite(buffer: Tensor, values: Tensor, mask: Tensor) -> None:
    """Copy `values` to the head of `buffer`, where `mask` is set."""
    head = buffer[: len(values)]
    torch.where(mask, values.to(head.dtype), head, out=head)
