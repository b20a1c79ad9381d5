"""Verify drafts by rejection sampling (Leviathan et al., 2023, arXiv:2211.17192).

A request has one row of logits for each draft and a last row for the token after them all. With
p the target's distribution and q the draft's, draft x is accepted with probability p(x) / q(x).
The first row that accepts nothing samples from max(p - q, 0), and the request's later rows are
dropped. Every emitted token then follows p, whatever q is.

Without draft logits, q is 1 at the draft. In a row without a draft, q is 0 everywhere.
"""

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from vllm_ascend_sfa.runner.indexing import arange_like, ban_tokens, locate_items
from vllm_ascend_sfa.runner.sampling.draw import gumbel_sample, temperature_divisor
from vllm_ascend_sfa.runner.sampling.history import NO_TOKEN
from vllm_ascend_sfa.runner.sampling.logprobs import compute_token_logprobs
from vllm_ascend_sfa.runner.sampling.noise import acceptance_noise


def gather_draft_sampled(
    input_ids: Tensor,
    positions: Tensor,
    logits_indices: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    prefill_len: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each row's input token and position. A step that starts in the prompt has no real drafts."""
    pos = positions[logits_indices]
    starts_in_prompt = pos - expanded_local_pos < prefill_len[expanded_idx_mapping]
    is_placeholder = starts_in_prompt & (expanded_local_pos > 0)
    return input_ids[logits_indices].masked_fill_(is_placeholder, NO_TOKEN), pos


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
    sampler = rejection_sampler.sampler
    states = sampler.sampling_states
    logits = sampler.apply_sampling_params(
        logits,
        expanded_idx_mapping,
        idx_mapping,
        idx_mapping_np,
        pos,
        draft_sampled,
        expanded_local_pos,
        seq_lens_upper_bound_np,
    )
    # A row judges the input token of the request's next row.
    drafts = draft_sampled.masked_fill(expanded_local_pos == 0, NO_TOKEN).roll(-1).long()
    steps = arange_like(rejection_sampler.num_speculative_steps + 1, drafts)
    rows = (cu_num_logits[:-1].unsqueeze(1) + steps).clamp_(max=len(logits) - 1)

    likeliest = logits.argmax(dim=1)
    is_accepted = drafts == likeliest
    if not states.temperature.np[idx_mapping_np].any():
        return logits, likeliest[rows], _count_leading(is_accepted[rows]) + 1

    temperature = states.temperature.gpu[expanded_idx_mapping]
    is_greedy = temperature == 0
    columns = drafts.unsqueeze(1)
    threshold = acceptance_noise(states.seeds.gpu[expanded_idx_mapping], pos).log_()
    proposals = None
    if draft_logits is not None:
        # The cache has no step for a request's last row, which has no draft either.
        step = expanded_local_pos.clamp(max=draft_logits.values.shape[1] - 1)
        proposals = draft_logits.values[expanded_idx_mapping, step].float()
        proposals /= temperature_divisor(temperature)
        threshold += compute_token_logprobs(proposals, columns).squeeze(1)
    passes = (drafts >= 0) & (compute_token_logprobs(logits, columns).squeeze(1) > threshold)
    num_accepted = _count_leading(torch.where(is_greedy, is_accepted, passes)[rows])

    last = (cu_num_logits[:-1] + num_accepted).long()
    proposals = None if proposals is None else proposals[last]
    residual = _residual(logits[last], proposals, columns[last])
    resampled = gumbel_sample(
        residual,
        idx_mapping,
        states.temperature.gpu,
        states.seeds.gpu,
        pos[last],
        apply_temperature=False,
        is_drafting=False,
        use_fp64=sampler.use_fp64_gumbel,
    )
    final = torch.where(is_greedy[last], likeliest[last], resampled)
    sampled = torch.where(steps < num_accepted.unsqueeze(1), drafts[rows], final.unsqueeze(1))
    return logits, sampled, num_accepted + 1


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


def _count_leading(is_accepted: Tensor) -> Tensor:
    """A request's last row accepts nothing, so the count never runs into the next request."""
    return ((~is_accepted).cumsum(dim=1, dtype=torch.int32) == 0).sum(dim=1, dtype=torch.int32)


def _residual(target: Tensor, proposal: Tensor | None, rejected: Tensor) -> Tensor:
    """Logits of max(p - q, 0), from those of p and q. May overwrite `target`."""
    if proposal is None:
        ban_tokens(target, rejected, rejected >= 0)
        return target
    log_p = target.log_softmax(dim=1, dtype=torch.float32)
    ratio = proposal.log_softmax(dim=1).sub_(log_p).exp_()
    has_excess = ratio < 1
    residual = ratio.neg_().log1p_().add_(log_p).masked_fill_(~has_excess, -torch.inf)
    # Rounding can reject a draft where p equals q, which leaves nothing to sample from but p.
    return torch.where((rejected >= 0) & has_excess.any(dim=1, keepdim=True), residual, log_p)
