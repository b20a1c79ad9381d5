"""What a DCP rank is asked in a decode, and the form of its answer."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.batch import PagedBatch
from vllm_ascend_sfa.cache.formats import LATENT_WIDTH
from vllm_ascend_sfa.cache.layouts import ShardedLayout

# Vector instructions read 32 bytes at a time, so the fp32 log-sum-exp fills that many.
LSE_COPIES = 8
# The log-sum-exp of a rank that owns no pick. Minus infinity would give NaN where no rank does.
NO_KEYS = -3e38


class Shard(NamedTuple):
    """One rank's part in a decode step."""

    batch: PagedBatch
    rank: int
    layout: ShardedLayout
    own_heads: int
    # Calls its argument, or returns what that gave for the same picks in an earlier layer.
    remembered: Callable[[Callable[[], Tensor]], Tensor] = lambda compute: compute()


def entry_width(dtype: torch.dtype) -> int:
    """A head's 512 values and its log-sum-exp, counted in elements of `dtype`."""
    return LATENT_WIDTH + 4 * LSE_COPIES // dtype.itemsize


def pack(out: Tensor, lse: Tensor, ranks: int, own_heads: int) -> Tensor:
    """From out [T, N, 512] and lse [T, N] to each rank's heads, [ranks, T, own heads, entry]."""
    copies = lse.nan_to_num(nan=NO_KEYS, neginf=NO_KEYS).unsqueeze(-1).view(torch.int32)
    words = torch.cat([out.view(torch.int32), copies.expand(-1, -1, LSE_COPIES)], -1)
    by_share = words.unflatten(1, (-1, own_heads)).movedim(1, 0)
    # Ranks are ordered PCP first, so each PCP rank gets the same sequence of shares.
    return by_share.repeat(ranks // by_share.shape[0], 1, 1, 1).view(out.dtype)


def unpack(message: Tensor) -> tuple[Tensor, Tensor]:
    return message[..., :LATENT_WIDTH], message.view(torch.float32)[..., -1]
