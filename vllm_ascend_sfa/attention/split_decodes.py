"""Decodes under DCP in a step that is split by token.

A decode's context is not worth gathering, so its query still goes to the shards. The rank that has
the token sends every TP rank the heads that it attends for, and gets their results back.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_dcp_group, get_pcp_group
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH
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
        is_decode.flat[share.tokens :] = False
        dealt, counts = share.by_rank[is_decode], is_decode.sum(1).tolist()
        reorderings = None
        if (np.diff(dealt) < 0).any():
            both = np.stack((dealt.argsort(), dealt), dtype=np.int32)
            reorderings = async_tensor_h2d(both, share.order.device)
        return cls(counts, counts[share.rank], reorderings)

    def spread(self, latent: Tensor, rope: Tensor, picks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From this rank's rows with all heads, every decode with the heads of the DCP group."""
        ranks, own, top_k = len(self.counts), self.own, picks.shape[1]
        sharing = get_dcp_group().world_size // get_pcp_group().world_size  # TP ranks in that group
        groups, width = ranks // sharing, LATENT_WIDTH + ROPE_WIDTH
        query = packed_query(latent, rope)[:own].view(torch.int32).unflatten(1, (groups, -1))
        words = torch.cat([query.flatten(2), picks[:own, None].expand(-1, groups, -1)], -1)
        message = words.transpose(0, 1).unsqueeze(1).expand(-1, sharing, -1, -1).flatten(0, 2)
        words = exchange_rows(message, [own] * ranks, self.counts)
        if self.reorderings is not None:
            words = words.index_select(0, self.reorderings[0])
        query = words[:, :-top_k].view(latent.dtype).unflatten(1, (-1, width))
        return query[..., :LATENT_WIDTH], query[..., LATENT_WIDTH:], words[:, -top_k:].contiguous()

    def collect(self, results: Tensor, out: Tensor) -> None:
        """From every decode's results for this rank's heads, fill this rank's rows of `out`."""
        ranks, own = len(self.counts), self.own
        if self.reorderings is not None:
            results = results.index_select(0, self.reorderings[1])
        by_rank = exchange_rows(results, self.counts, [own] * ranks).unflatten(0, (ranks, own))
        out[:own].unflatten(1, (ranks, -1)).copy_(by_rank.transpose(0, 1))
