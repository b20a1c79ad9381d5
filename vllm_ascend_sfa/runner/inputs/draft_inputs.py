"""The draft model's inputs: its first pass over the target's batch, then one token a request."""

from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

from vllm_ascend_sfa.ops.step_inputs import ADVANCE_DRAFTS, BEGIN_DRAFTS, NARROW_DRAFTS
from vllm_ascend_sfa.runner.operators import step_operators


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
    tokens = slice(input_batch.num_tokens)
    step_operators()[BEGIN_DRAFTS](
        input_batch.input_ids[tokens],
        input_batch.positions[tokens],
        input_batch.query_start_loc,
        input_batch.seq_lens,
        input_batch.idx_mapping[: input_batch.num_reqs],
        num_sampled,
        num_rejected,
        last_sampled.view(-1),
        next_prefill_tokens[0],
        input_buffers.input_ids,
        input_buffers.positions,
        input_buffers.query_start_loc,
        input_buffers.seq_lens,
        last_token_indices,
    )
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
    assert ADVANCE_DRAFT_POSITIONS, "as they do under MTP"
    target = draft_tokens, target_seq_lens, num_rejected
    buffers = input_ids, positions, sample_src_positions, query_start_loc, seq_lens
    step_operators()[NARROW_DRAFTS](*target, *buffers, max_model_len)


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
    """Record this step's drafts, and feed them to the next. After the last, nothing reads that."""
    assert advance_draft_positions, "as they do under MTP"
    step_operators()[ADVANCE_DRAFTS](
        draft_tokens[:num_reqs],
        current_draft_step,
        max_model_len,
        output_draft_tokens,
        input_buffers.input_ids,
        input_buffers.positions,
        sample_src_positions,
        input_buffers.seq_lens,
    )
    next_input_hidden_states[:num_reqs] = hidden_states[:num_reqs]
