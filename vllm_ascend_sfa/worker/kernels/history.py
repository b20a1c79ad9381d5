"""The tokens that precede a row of logits.

Under speculative decoding a request has several rows. The row at local position n follows the
request's committed tokens and n draft tokens, which exist only in the step's input ids.
"""

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext

from .indexing import arange_like

NO_TOKEN = -1


def max_num_drafts(ctx: LogitsContext) -> int:
    """A host-side bound on the local position of any row; zero without speculation."""
    return len(ctx.expanded_idx_mapping) - len(ctx.idx_mapping_np)


def draft_tokens(ctx: LogitsContext, distance: Tensor) -> tuple[Tensor, Tensor]:
    """The token `distance` places before each row's next token, and whether that is a draft."""
    rows = arange_like(len(ctx.input_ids), distance).unsqueeze(1)
    tokens = ctx.input_ids[(rows + 1 - distance).clamp_(0, len(rows) - 1)]
    return tokens, distance <= ctx.expanded_local_pos.unsqueeze(1)


def preceding_tokens(
    ctx: LogitsContext,
    all_token_ids: Tensor,
    total_len: Tensor,
    distance: Tensor,
    first_position: Tensor | int = 0,
) -> tuple[Tensor, Tensor]:
    """The token `distance` places before each row's next token, and its position.

    `distance` is at least 1 and broadcasts to [rows, n]. Positions before `first_position` hold
    `NO_TOKEN`.
    """
    reqs = ctx.expanded_idx_mapping
    position = (total_len[reqs] + ctx.expanded_local_pos).unsqueeze(1) - distance
    tokens = all_token_ids[reqs.unsqueeze(1), position.clamp(0, all_token_ids.shape[1] - 1)]
    if max_num_drafts(ctx):
        drafts, is_draft = draft_tokens(ctx, distance)
        tokens = torch.where(is_draft, drafts, tokens)
    return tokens.masked_fill_(position < first_position, NO_TOKEN), position
