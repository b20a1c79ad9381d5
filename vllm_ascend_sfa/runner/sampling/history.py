"""The tokens that a request brings, and those that precede a row of logits.

Under speculative decoding a request has several rows. The row at local position n follows the
request's committed tokens and n draft tokens, which exist only in the step's input ids.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext

from vllm_ascend_sfa.ops.indexing import arange_like, take_cells
from vllm_ascend_sfa.ops.workspace import tile_elements

NO_TOKEN = -1


def whole_histories(
    all_token_ids: Tensor, reqs: list[int], lengths: np.ndarray
) -> Iterator[tuple[Tensor, Tensor]]:
    """Groups of the requests `reqs`, each with a copy of its rows as far as the longest goes.

    A group fills at most one tile, or is a single request, however long its neighbours are.
    """
    waiting = sorted(set(reqs), key=lambda req: -lengths[req])
    while waiting:
        longest = max(int(lengths[waiting[0]]), 1)
        size = max(tile_elements(all_token_ids.device) // longest, 1)
        group, waiting = waiting[:size], waiting[size:]
        # Indexing a slice of the table would first copy that slice of every row.
        tokens = torch.stack([all_token_ids[req, :longest] for req in group])
        yield async_tensor_h2d(group, dtype=torch.int64, device=tokens.device), tokens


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
    tokens = take_cells(all_token_ids, reqs[:, None], position.clamp(0, all_token_ids.shape[1] - 1))
    if max_num_drafts(ctx):
        drafts, is_draft = draft_tokens(ctx, distance)
        tokens = torch.where(is_draft, drafts, tokens)
    return tokens.masked_fill_(position < first_position, NO_TOKEN), position
