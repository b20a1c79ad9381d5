"""A TP rank's tokens in a step that is split by token.

Later queries have more keys to score, so each rank takes one stretch from the front of the batch
and one from its back. The ranks' tokens, one rank after another, are in "dealt order". That order
depends only on the number of tokens, so PCP ranks, which have equally many, share it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_tp_group
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_ascend_sfa.cache.batch import PagedBatch, Queries
from vllm_ascend_sfa.token_split import least_split_step

_profiles_decodes = ContextVar("profiles_decodes", default=False)


@dataclass(frozen=True, eq=False)
class TokenShare:
    """Every rank has `width` rows. Those past the last token repeat it, and come last."""

    tokens: int
    rank: int
    by_rank: np.ndarray  # [ranks, width]: the token of each row, ascending within a rank
    order: Tensor  # the same on the device, flat
    places: Tensor  # [tokens]: each token's row in dealt order

    @classmethod
    def of(cls, tokens: int, ranks: int, rank: int, device: torch.device) -> "TokenShare":
        width = -(-tokens // ranks)
        order, front, back = np.full(ranks * width, tokens - 1), 0, tokens
        for first in range(0, tokens, width):
            count = min(width, tokens - first)
            early, late = count - count // 2, count // 2
            order[first : first + count] = np.r_[front : front + early, back - late : back]
            front, back = front + early, back - late
        both = np.concatenate((order, order[:tokens].argsort()), dtype=np.int32)
        uploaded = async_tensor_h2d(both, device).split([len(order), tokens])
        return cls(tokens, rank, order.reshape(ranks, width), *uploaded)

    @property
    def width(self) -> int:
        return self.by_rank.shape[1]

    @property
    def rows(self) -> slice:
        """This rank's, in dealt order."""
        return slice(self.rank * self.width, (self.rank + 1) * self.width)

    def own(self, whole: Tensor) -> Tensor:
        return whole.index_select(0, self.order[self.rows])

    def gather(self, own: Tensor) -> Tensor:
        """All tokens' rows, in dealt order."""
        return get_tp_group().all_gather(own, dim=0)[: self.tokens]

    def whole(self, own: Tensor) -> Tensor:
        """All tokens' rows, in the batch's order."""
        return self.gather(own).index_select(0, self.places)

    def dealt_slots(self, slots: Tensor) -> Tensor:
        """In a PCP prefill, the slots are those of each PCP rank's tokens in turn."""
        return slots.view(-1, self.tokens).index_select(1, self.order[: self.tokens]).view(-1)

    def cut(self, whole: Queries, on_device: bool = True) -> Queries:
        """This rank's queries, in pieces. A piece is a stretch of one request's queries.

        Without `on_device` the batch stays the whole step's, for a caller that makes its own.
        """
        own, ends = self.by_rank[self.rank], whole.lens.cumsum()
        own = own[own < ends[-1]]  # PCP pads a step with tokens of no request
        rows = ends.searchsorted(own, side="right")
        later = ends[rows] - 1 - own
        last = np.flatnonzero((later == 0) | (np.diff(own, append=-1) != 1))
        rows, later, batch = rows[last], later[last], whole.batch
        if on_device:
            on_host = np.stack((last + 1, rows, later), dtype=np.int32)
            query_ends, chosen, unseen = async_tensor_h2d(on_host, batch.key_lens.device)
            is_run = len(rows) and (np.diff(rows) == 1).all()
            key_lens, table = (
                each[rows[0] : rows[-1] + 1] if is_run else each.index_select(0, chosen)
                for each in (batch.key_lens, batch.block_table)
            )
            # A piece lacks the keys of its request's later queries, so the mask stays causal.
            batch = PagedBatch(query_ends, key_lens - unseen, table)
        lens = np.diff(last, prepend=-1)
        return Queries(batch, lens, whole.contexts[rows] - later, whole.rows[rows])


class TokenDealer:
    """Tells whether a step is split. All the builders and layers of a TP group agree."""

    def __init__(self, config: VllmConfig) -> None:
        self._least = least_split_step(config)
        self._uses_pcp = config.parallel_config.prefill_context_parallel_size > 1
        self._decode_len = 1 + config.num_speculative_tokens

    def of_step(self, common: CommonAttentionMetadata) -> TokenShare | None:
        assert common.positions is not None
        if self._least is None or len(common.positions) < self._least:
            return None
        if self._uses_pcp:
            assert common.is_prefilling is not None
            has_prefill = common.is_prefilling.numpy().any()
        else:
            # vLLM may replay a decode graph for a shorter chunk.
            has_prefill = np.diff(common.query_start_loc_cpu.numpy()).max() > self._decode_len
        return _share(len(common.positions), common.positions.device) if has_prefill else None

    def of_profile(self, positions: Tensor) -> TokenShare | None:
        """The memory profile's steps have no requests, and by default count as prefills."""
        if self._least is None or len(positions) < self._least or _profiles_decodes.get():
            return None
        return _share(len(positions), positions.device)


@contextmanager
def profiling_unsplit_steps() -> Iterator[None]:
    token = _profiles_decodes.set(True)
    try:
        yield
    finally:
        _profiles_decodes.reset(token)


def exchange_rows(
    rows: Tensor, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """Send each TP rank its stretch of `rows`. Without counts, all stretches are equally long."""
    communicator = get_tp_group().device_communicator
    assert communicator is not None
    return communicator.all_to_all_single(rows, received, sent)


def _share(tokens: int, device: torch.device) -> TokenShare:
    tp = get_tp_group()
    return _last_share(tokens, tp.world_size, tp.rank_in_group, device)


# Every builder of a step asks for it, and a long prompt's steps are all of one size.
_last_share = lru_cache(maxsize=1)(TokenShare.of)
