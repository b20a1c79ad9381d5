"""Force the end of reasoning once a request has spent its `thinking_token_budget`.

A request is reasoning while its last start marker comes after its last end marker. Its tokens
are searched in full once, on admission. After that, a step searches only the newest ones.
"""

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu.sample.thinking_budget import ThinkingBudgetState

from vllm_ascend_sfa.ops.indexing import arange_like
from vllm_ascend_sfa.runner.sampling.history import NO_TOKEN, preceding_tokens, whole_histories

_NOT_FOUND = -1
_FORCED_LOGIT = 1e9


def admit_requests(state: ThinkingBudgetState) -> None:
    if not state.enabled:
        return
    if state._budget_dirty:
        state.thinking_token_budget.copy_to_uva()
        state._budget_dirty = False

    req_states = state.req_states
    for reqs, tokens in whole_histories(
        req_states.all_token_ids.gpu, state._reset_reqs, req_states.prefill_len.np
    ):
        tokens = torch.nn.functional.pad(tokens, (0, _longest_marker(state)))
        positions = arange_like(tokens.shape[1], tokens).expand_as(tokens)
        tokens.masked_fill_(positions >= req_states.total_len.gpu[reqs].unsqueeze(1), NO_TOKEN)
        for marker, last_seen in _tracked_markers(state):
            last_seen[reqs] = _find(marker, tokens, positions).amax(dim=1)
    state._reset_reqs.clear()


def apply_thinking_budget(state: ThinkingBudgetState, logits: Tensor, ctx: LogitsContext) -> None:
    if not state.enabled or not state.use_thinking_budget[ctx.idx_mapping_np].any():
        return
    reqs, req_states = ctx.expanded_idx_mapping, state.req_states
    total_len = req_states.total_len.gpu
    # The window holds this step's drafts, the tokens that the previous step committed, and the
    # beginning of a marker that ends among them.
    width = 2 * req_states.num_speculative_steps + _longest_marker(state)
    distance = torch.arange(width, 0, -1, dtype=torch.int32, device=logits.device)
    tokens, positions = preceding_tokens(ctx, req_states.all_token_ids.gpu, total_len, distance)

    num_committed = total_len[reqs]
    latest = []
    for marker, last_seen in _tracked_markers(state):
        found = torch.maximum(_find(marker, tokens, positions), last_seen[reqs].unsqueeze(1))
        latest.append(found.amax(dim=1))
        # Drafts may be rejected, so a marker that needs one is not remembered.
        is_committed = found <= (num_committed - len(marker)).unsqueeze(1)
        remembered = found.masked_fill_(~is_committed, _NOT_FOUND).amax(dim=1)
        last_seen[reqs] = torch.maximum(remembered, last_seen[reqs])
    last_start, last_end = latest

    budget = state.thinking_token_budget.gpu[reqs]
    reasoning_begin = last_start + len(state.reasoning_start_token_ids)
    spent = num_committed + ctx.expanded_local_pos - reasoning_begin
    is_forced = (budget >= 0) & (last_start > last_end) & (spent >= budget)
    forced = _next_marker_token(state.reasoning_end_token_ids, tokens)
    values = logits.gather(1, forced).masked_fill_(is_forced.unsqueeze(1), _FORCED_LOGIT)
    logits.scatter_(1, forced, values)


def _tracked_markers(state: ThinkingBudgetState) -> list[tuple[Tensor, Tensor]]:
    return [
        (state.reasoning_start_token_ids, state.cached_last_start),
        (state.natural_reasoning_end_token_ids, state.cached_last_end),
    ]


def _longest_marker(state: ThinkingBudgetState) -> int:
    return max(
        len(state.reasoning_start_token_ids),
        len(state.natural_reasoning_end_token_ids),
        len(state.reasoning_end_token_ids),
    )


def _find(marker: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
    """For each place in each row: its position if `marker` begins there, else `_NOT_FOUND`."""
    width = tokens.shape[1] - len(marker) + 1
    differs = tokens[:, :width] != marker[0]
    for place in range(1, len(marker)):
        differs |= tokens[:, place : place + width] != marker[place]
    return positions[:, :width].masked_fill(differs, _NOT_FOUND)


def _next_marker_token(marker: Tensor, tokens: Tensor) -> Tensor:
    """Continue the longest proper prefix of `marker` that each row of `tokens` ends with."""
    lengths = torch.arange(len(marker), device=marker.device)
    # Row n of this table lines the marker's first n tokens up with the end of a row of tokens.
    aligned = lengths.unsqueeze(1) - len(marker) + lengths
    agrees = (tokens[:, None, -len(marker) :] == marker[aligned.clamp(min=0)]) | (aligned < 0)
    longest = (agrees.all(dim=2) * lengths).amax(dim=1, keepdim=True)
    return marker[longest].long()
