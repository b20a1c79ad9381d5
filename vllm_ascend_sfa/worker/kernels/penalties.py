"""Repetition, frequency and presence penalties, and the token statistics behind them."""

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu.sample.penalties import PenaltiesState

from .bit_sets import pack_bits, unpack_bits
from .history import draft_tokens, max_num_drafts
from .indexing import arange_like


def bincount(
    expanded_idx_mapping: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    prefill_len: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
    max_prefill_len: int,
) -> None:
    """Rebuild the statistics of newly added requests. A resumed one already has output tokens."""
    reqs = expanded_idx_mapping
    vocab_size = output_bin_counts.shape[1]
    tokens = all_token_ids[:, :max_prefill_len][reqs].clamp_(0, vocab_size - 1).long()
    positions = arange_like(max_prefill_len, prompt_len)
    is_prompt = positions < prompt_len[reqs].unsqueeze(1)
    is_output = ~is_prompt & (positions < prefill_len[reqs].unsqueeze(1))

    counts = output_bin_counts.new_zeros(len(reqs), prompt_bin_mask.shape[1] * 32)
    in_prompt = counts.scatter_add_(1, tokens, is_prompt.int()) > 0
    prompt_bin_mask[reqs] = pack_bits(in_prompt)
    counts.zero_().scatter_add_(1, tokens, is_output.int())
    output_bin_counts[reqs] = counts[:, :vocab_size]


def apply_penalties(state: PenaltiesState, logits: Tensor, ctx: LogitsContext) -> Tensor:
    batch = ctx.idx_mapping_np
    if not state.use_penalty[batch].any():
        return logits
    reqs = ctx.expanded_idx_mapping
    vocab_size = logits.shape[1]
    counts = state.output_bin_counts[:, :vocab_size][reqs]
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
