"""Decodes under DCP in a step that is split by token.

A decode's context is not worth gathering, so its query still goes to the shards. For that, the rank
that has the token sends each TP rank its own heads, and gets their results back.
"""

from typing import NamedTuple, Self

import numpy as np
from torch import Tensor
from vllm.distributed.parallel_state import get_tp_group
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_sfa.cache.formats import LATENT_WIDTH
from vllm_ascend_sfa.ops.attention.query import packed_query
from vllm_ascend_sfa.token_share import TokenShare, exchange_rows


class SplitDecodes(NamedTuple):
    """A batch starts with its decodes, and so does each rank's share of it."""

    counts: list[int]  # of each rank
    own: int
    # From dealt order to the batch's and back. They differ only in a step of mostly decodes.
    reorderings: Tensor | None

    @classmethod
    def of(cls, share: TokenShare, tokens: int) -> Self:
        is_decode = share.by_rank < tokens
        dealt, counts = share.by_rank[is_decode], is_decode.sum(1).tolist()
        reorderings = None
        if (np.diff(dealt) < 0).any():
            both = np.stack((dealt.argsort(), dealt), dtype=np.int32)
            reorderings = async_tensor_h2d(both, share.order.device)
        return cls(counts, counts[share.rank], reorderings)

    def spread(self, latent: Tensor, rope: Tensor, picks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From this rank's rows with all heads, every decode with this rank's heads."""
        ranks = len(self.counts)
        by_head = packed_query(latent, rope)[: self.own].unflatten(1, (ranks, -1))
        query = self._from_all(by_head.transpose(0, 1))
        if any(self.counts[1:]):
            picks = self._from_all(picks[: self.own].expand(ranks, -1, -1))
        else:  # as usual, the first rank has them all, and need not make a copy for each
            own = picks[: self.counts[0]]
            picks = get_tp_group().broadcast(own if self.own else own.new_empty(own.shape))
        return query[..., :LATENT_WIDTH], query[..., LATENT_WIDTH:], picks

    def collect(self, results: Tensor, out: Tensor) -> None:
        """From every decode's results for this rank's heads, fill this rank's rows of `out`."""
        ranks, own = len(self.counts), self.own
        if self.reorderings is not None:
            results = results.index_select(0, self.reorderings[1])
        by_rank = exchange_rows(results, self.counts, [own] * ranks).unflatten(0, (ranks, own))
        out[:own].unflatten(1, (ranks, -1)).copy_(by_rank.transpose(0, 1))

    def _from_all(self, by_receiver: Tensor) -> Tensor:
        rows = exchange_rows(by_receiver.flatten(0, 1), [self.own] * len(self.counts), self.counts)
        return rows if self.reorderings is None else rows.index_select(0, self.reorderings[0])
