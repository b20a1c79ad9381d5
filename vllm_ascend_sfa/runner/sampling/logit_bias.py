"""`allowed_token_ids`, `logit_bias` and `min_tokens`, in that order."""

import torch
from torch import Tensor
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor, UvaBackedTensor
from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext

from vllm_ascend_sfa.ops.indexing import arange_like, ban_tokens


def apply_logit_bias(state: LogitBiasState, logits: Tensor, ctx: LogitsContext) -> Tensor:
    if state.num_allowed_token_ids.np[ctx.idx_mapping_np].any():
        _keep_allowed_tokens(state, logits, ctx)
    if state.num_logit_bias.np[ctx.idx_mapping_np].any():
        _add_biases(state, logits, ctx)
    if state.num_stop_token_ids.np[ctx.idx_mapping_np].any():
        _ban_early_stops(state, logits, ctx)
    return logits


def _listed_tokens(
    lists: StagedWriteTensor, lengths: UvaBackedTensor, logits: Tensor, ctx: LogitsContext
) -> tuple[Tensor, Tensor]:
    """Each row's token list, padded with valid ids, and which entries count."""
    reqs = ctx.expanded_idx_mapping
    width = int(lengths.np[ctx.idx_mapping_np].max())
    listed = lists.gpu[:, :width][reqs]
    token_ids = listed.clamp(0, logits.shape[1] - 1)
    is_listed = arange_like(width, listed) < lengths.gpu[reqs].unsqueeze(1)
    return token_ids.long(), is_listed & (token_ids == listed)


def _keep_allowed_tokens(state: LogitBiasState, logits: Tensor, ctx: LogitsContext) -> None:
    token_ids, is_listed = _listed_tokens(
        state.allowed_token_ids, state.num_allowed_token_ids, logits, ctx
    )
    token_ids = torch.where(is_listed, token_ids, token_ids[:, :1])
    allowed_logits = logits.gather(1, token_ids)
    logits.masked_fill_(is_listed.any(dim=1, keepdim=True), -torch.inf)
    logits.scatter_(1, token_ids, allowed_logits)


def _add_biases(state: LogitBiasState, logits: Tensor, ctx: LogitsContext) -> None:
    token_ids, is_listed = _listed_tokens(
        state.logit_bias_token_ids, state.num_logit_bias, logits, ctx
    )
    biases = state.logit_bias.gpu[:, : token_ids.shape[1]][ctx.expanded_idx_mapping]
    logits.scatter_add_(1, token_ids, torch.where(is_listed, biases, 0))


def _ban_early_stops(state: LogitBiasState, logits: Tensor, ctx: LogitsContext) -> None:
    reqs = ctx.expanded_idx_mapping
    token_ids, is_listed = _listed_tokens(
        state.stop_token_ids, state.num_stop_token_ids, logits, ctx
    )
    is_banned = is_listed & (ctx.pos + 1 < state.min_lens.gpu[reqs]).unsqueeze(1)
    if not state.restore_when_all_masked.np[ctx.idx_mapping_np].any():
        ban_tokens(logits, token_ids, is_banned)
        return

    # A grammar that leaves nothing but a stop token overrides min_tokens.
    before = logits.gather(1, token_ids)
    ban_tokens(logits, token_ids, is_banned)
    is_stuck = (logits.amax(dim=1) == -torch.inf) & (state.restore_when_all_masked.gpu[reqs] != 0)
    is_restored = is_stuck.unsqueeze(1) & before.isfinite()
    logits.scatter_(1, token_ids, torch.where(is_restored, before, logits.gather(1, token_ids)))
