"""Verify drafts by rejection sampling (Leviathan et al., 2023, arXiv:2211.17192).

A request has one row of logits for each draft and a last row for the token after them all. With
p the target's distribution and q the draft's, draft x is accepted with probability p(x) / q(x).
The first row that accepts nothing samples from max(p - q, 0), and the request's later rows are
dropped. Every emitted token then follows p, whatever q is.

A greedy draft has q = 1. Sampling from p and accepting the draft if it comes up is then the same
rule, and needs no probabilities. It also gives a seeded request the tokens that it would get
without drafts, however many the scheduler has room for.
"""

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from vllm_ascend_sfa.ops.indexing import arange_like, locate_items, take
from vllm_ascend_sfa.ops.sampling import ACCEPT_DRAFTS
from vllm_ascend_sfa.ops.sampling.arguments import Odds
from vllm_ascend_sfa.ops.step_inputs import COUNT_DRAFTS, READ_SCORED
from vllm_ascend_sfa.runner.operators import step_operators
from vllm_ascend_sfa.runner.sampling import draw
from vllm_ascend_sfa.runner.sampling.history import NO_TOKEN
from vllm_ascend_sfa.runner.sampling.logprobs import compute_token_logprobs


def gather_draft_sampled(
    input_ids: Tensor,
    positions: Tensor,
    logits_indices: Tensor | slice,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    prefill_len: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each row's input token and position. A step that starts in the prompt has no real drafts."""
    if isinstance(logits_indices, slice):  # From scored_rows.py: no request is in its prompt.
        return input_ids[logits_indices], positions[logits_indices]
    tokens, pos = (each.new_empty(len(logits_indices)) for each in (input_ids, positions))
    listed = logits_indices, expanded_idx_mapping, expanded_local_pos
    step_operators()[READ_SCORED](input_ids, positions, prefill_len, *listed, tokens, pos)
    return tokens, pos


def count_drafts(runner: GPUModelRunner, batch: InputBatch) -> tuple[Tensor | None, Tensor | None]:
    """For the statistics, each request's drafts and those of them that this step verifies."""
    if runner.speculator is None or batch.num_draft_tokens_per_req is None:
        return None, None
    rows = batch.idx_mapping
    counts = torch.empty_like(rows), torch.empty_like(rows)
    step_operators()[COUNT_DRAFTS](
        runner.req_states.draft_tokens, rows, batch.cu_num_logits, *counts
    )
    return counts


def verify_drafts(
    rejection_sampler: RejectionSampler,
    logits: Tensor,
    draft_logits: DraftLogitsCache | None,
    draft_sampled: Tensor,
    pos: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    idx_mapping_np: np.ndarray,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    seq_lens_upper_bound_np: np.ndarray,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the processed logits, [requests, steps + 1] tokens, and how many of them count."""
    sampler, width = rejection_sampler.sampler, rejection_sampler.num_speculative_steps + 1
    accept_drafts = step_operators()[ACCEPT_DRAFTS]
    batch = (
        expanded_idx_mapping,
        idx_mapping,
        idx_mapping_np,
        pos,
        draft_sampled,
        expanded_local_pos,
        seq_lens_upper_bound_np,
    )
    if draft_logits is None or draw.is_greedy(sampler, idx_mapping_np):
        chosen, logits = draw.sample(sampler, logits, *batch)
        return logits, *accept_drafts(chosen, draft_sampled, cu_num_logits, width)

    logits, states = sampler.apply_sampling_params(logits, *batch), sampler.sampling_states
    # A row judges the input token of the request's next row.
    drafts = draft_sampled.masked_fill(expanded_local_pos == 0, NO_TOKEN).roll(-1).long()
    temperature = take(states.temperature.gpu, expanded_idx_mapping)
    # The cache has no step for a request's last row, which has no draft either.
    step = expanded_local_pos.clamp(max=draft_logits.values.shape[1] - 1)
    proposals = draft_logits.values[expanded_idx_mapping, step].float()
    proposals /= draw.temperature_divisor(temperature)
    log_p, log_q = (compute_token_logprobs(each, drafts[:, None]) for each in (logits, proposals))
    likeliest, is_greedy = draw.likeliest(logits), temperature == 0
    chances = torch.where(is_greedy, (drafts == likeliest).float(), log_p.sub_(log_q).exp_()[:, 0])
    odds = Odds(chances, take(states.seeds.gpu, expanded_idx_mapping), pos)
    tokens, counts = accept_drafts(likeliest, draft_sampled, cu_num_logits, width, odds)

    num_accepted = counts - 1
    last = cu_num_logits[:-1] + num_accepted
    proposals = take(proposals, last)
    residual = _residual(take(logits, last), proposals, take(drafts, last) >= 0)
    resampled = draw.draw(sampler, residual, idx_mapping, take(pos, last))
    is_settled = arange_like(width, counts) < num_accepted.unsqueeze(1)
    is_settled |= take(is_greedy, last).unsqueeze(1)
    return logits, torch.where(is_settled, tokens, resampled.unsqueeze(1)), counts


def flatten_sampled(
    flat_sampled: Tensor,
    sampled: Tensor,
    sampled_stride: int,
    num_sampled: Tensor,
    cu_num_logits: Tensor,
    num_warps: int,
) -> None:
    """Takes the kernel's own arguments. Lists the emitted tokens by their rows of logits."""
    rows = arange_like(len(flat_sampled), cu_num_logits)
    owner, offset = locate_items(cu_num_logits, len(sampled), rows)
    torch.where(offset < num_sampled[owner], sampled[owner, offset], flat_sampled, out=flat_sampled)


def _residual(target: Tensor, proposal: Tensor, has_draft: Tensor) -> Tensor:
    """Logits of max(p - q, 0), from those of p and q. In a row without a draft, q is 0."""
    log_p = target.log_softmax(dim=1, dtype=torch.float32)
    ratio = proposal.log_softmax(dim=1).sub_(log_p).exp_()
    has_excess = ratio < 1
    residual = ratio.neg_().log1p_().add_(log_p).masked_fill_(~has_excess, -torch.inf)
    # Rounding can reject a draft where p equals q, which leaves nothing to sample from but p.
    return torch.where((has_draft & has_excess.any(dim=1)).unsqueeze(1), residual, log_p)
