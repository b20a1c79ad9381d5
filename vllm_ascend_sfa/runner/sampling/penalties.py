"""Repetition, frequency and presence penalties, and the token statistics behind them."""

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu.sample.penalties import PenaltiesState

from vllm_ascend_sfa.ops.indexing import arange_like, take
from vllm_ascend_sfa.runner.sampling.bit_sets import pack_bits, unpack_bits
from vllm_ascend_sfa.runner.sampling.history import draft_tokens, max_num_drafts, whole_histories


def admit_requests(state: PenaltiesState) -> None:
    """Rebuild the statistics of newly added requests. A resumed one already has output tokens."""
    req_states = state.req_states
    vocab_size = state.output_bin_counts.shape[1]
    for reqs, tokens in whole_histories(
        req_states.all_token_ids.gpu, state._new_penalties_reqs, req_states.prefill_len.np
    ):
        positions = arange_like(tokens.shape[1], tokens)
        is_prompt = positions < take(req_states.prompt_len.gpu, reqs).unsqueeze(1)
        is_output = ~is_prompt & (positions < take(req_states.prefill_len.gpu, reqs).unsqueeze(1))
        tokens = tokens.clamp_(0, vocab_size - 1).long()

        counts = state.output_bin_counts.new_zeros(len(reqs), vocab_size)
        state.prompt_bin_mask[reqs] = pack_bits(counts.scatter_add_(1, tokens, is_prompt.int()) > 0)
        state.output_bin_counts[reqs] = counts.zero_().scatter_add_(1, tokens, is_output.int())
    state._new_penalties_reqs.clear()
    for penalty in (state.repetition_penalty, state.frequency_penalty, state.presence_penalty):
        penalty.copy_to_uva()


def apply_penalties(state: PenaltiesState, logits: Tensor, ctx: LogitsContext) -> Tensor:
    batch = ctx.idx_mapping_np
    if not state.use_penalty[batch].any():
        return logits
    reqs = ctx.expanded_idx_mapping
    vocab_size = logits.shape[1]
    counts = take(state.output_bin_counts, reqs)[:, :vocab_size]
    if num_drafts := max_num_drafts(ctx):
        drafts, is_draft = draft_tokens(ctx, arange_like(num_drafts, counts) + 1)
        counts.scatter_add_(
            1, drafts.clamp(0, vocab_size - 1).long(), (is_draft & (drafts >= 0)).int()
        )
    in_output = counts > 0

    if (state.repetition_penalty.np[batch] != 1).any():
        is_repeat = unpack_bits(state.prompt_bin_mask[reqs], vocab_size) | in_output
        penalty = state.repetition_penalty.gpu[reqs].unsqueeze(1)
        factor = torch.where(logits > 0, penalty.reciprocal(), penalty)
        logits *= factor.masked_fill_(~is_repeat, 1)
    if state.frequency_penalty.np[batch].any():
        logits -= state.frequency_penalty.gpu[reqs].unsqueeze(1) * counts
    if state.presence_penalty.np[batch].any():
        logits -= state.presence_penalty.gpu[reqs].unsqueeze(1) * in_output
    return logits
