"""The two ways that bring every token to every rank. `ways.py` says what a holder is.

One gathers the holders' tokens and scatters the sums. The other pools them, which takes fewer
collectives and more bytes.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import NamedTuple, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.distributed.parallel_state import (
    GroupCoordinator,
    get_dp_group,
    get_ep_group,
    get_pcp_group,
    get_tp_group,
)
from vllm.forward_context import get_forward_context

from vllm_ascend_sfa.token_split import MOST_POOLED_TOKENS


class DPTokenCounts(NamedTuple):
    """Takes the place of vLLM's `DPMetadata`, which goes over the counts again in every layer."""

    most: int

    @classmethod
    def make(cls, parallel_config: object, num_tokens: int, counts: Tensor) -> Self:
        return cls(max(counts.tolist()))

    def sp_local_sizes(self, *args: object, **kwargs: object) -> AbstractContextManager[None]:
        """Only vLLM's own exchange of tokens needs them."""
        return nullcontext()


def holder_groups() -> list[GroupCoordinator]:
    """The groups whose other ranks hold other tokens."""
    return [group for group in (get_pcp_group(), get_dp_group()) if group.world_size > 1]


def busiest_holders_tokens(own_tokens: int) -> int:
    """The same on every rank. PCP ranks all have as many."""
    if get_dp_group().world_size == 1:
        return own_tokens
    return cast(DPTokenCounts, get_forward_context().dp_metadata).most


def gather(fields: Sequence[Tensor], padding: int) -> list[Tensor]:
    """All holders' rows of each field [T, n], in one message of 32-bit words.

    Every word of a row that stands for no token is `padding`.
    """
    words = [field.view(torch.int32) for field in fields]
    message = torch.cat(words, 1)
    if missing := busiest_holders_tokens(len(message)) - len(message):
        message = F.pad(message, (0, 0, 0, missing), value=padding)
    for group in holder_groups():
        message = group.all_gather(message, dim=0)
    parts = message.split([each.shape[1] for each in words], 1)
    return [part.contiguous().view(field.dtype) for part, field in zip(parts, fields, strict=True)]


def scatter_sums(gathered: Tensor, own_tokens: int) -> Tensor:
    for group in reversed(holder_groups()):
        gathered = group.reduce_scatter(gathered, dim=0)
    return gathered[:own_tokens]


class Pool(NamedTuple):
    """A small step, in which every rank has a row for each token of every holder.

    Then one sum over all ranks completes the attention and spreads the tokens, and another
    completes the experts and brings the results back.
    """

    own: slice
    rows: int
    is_first_holder: bool

    @classmethod
    def of_step(cls, own_tokens: int) -> Self:
        ranks, tp = get_ep_group(), get_tp_group().world_size
        each, holder = busiest_holders_tokens(own_tokens), ranks.rank_in_group // tp
        own = slice(holder * each, holder * each + own_tokens)
        return cls(own, each * ranks.world_size // tp, holder == 0)

    def spread(self, partial: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        """From a TP rank's share of the attention's result, all holders' results and residuals.

        The residual travels in rows of its own. Added first, it would be rounded by every rank.
        """
        zeros = _zeros(partial.shape[1], partial.dtype, partial.device)
        before, after = zeros[: self.own.start], zeros[self.own.stop : self.rows]
        if get_tp_group().rank_in_group:
            residual = zeros[: len(residual)]
        pieces = before, partial, after, before, residual, after
        return get_ep_group().all_reduce(torch.cat([each for each in pieces if len(each)])).chunk(2)


@cache
def _zeros(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made in the run that precedes every capture, so that no graph owns them."""
    return torch.zeros(MOST_POOLED_TOKENS, width, dtype=dtype, device=device)
