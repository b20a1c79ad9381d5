"""Where a request's positions live under decode context parallelism (DCP).

One scheduler block covers `block_size * dcp_size` positions. The main cache keeps this rank's share
of them. The indexer cache keeps them all, as `dcp_size` consecutive blocks.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import torch

from vllm_ascend_sfa.cache.batch import keep_picks, paged_slots

# A broadcast over so short an axis is not vectorised. For a large table, a pass for each wins.
_FEW_REPLICAS = 4
_LARGE_TABLE = 4096


class SlotBuffers(NamedTuple):
    """One entry for each token, so that deriving slots allocates nothing."""

    slots: torch.Tensor
    positions: torch.Tensor
    entries: torch.Tensor
    unused: torch.Tensor

    @classmethod
    def empty(cls, tokens: int, device: torch.device) -> Self:
        dtypes = torch.int32, torch.int32, torch.int32, torch.bool
        return cls(*(torch.empty(tokens, dtype=dtype, device=device) for dtype in dtypes))


@dataclass(frozen=True)
class ReplicatedLayout:
    """Scheduler block b holds blocks b*D to b*D + D - 1, in position order, on every rank."""

    block_size: int
    dcp_size: int

    @property
    def rows_per_page(self) -> int:
        return self.block_size * self.dcp_size

    def expand_table(self, block_table: torch.Tensor, out: torch.Tensor) -> None:
        """Write the blocks of each page of the scheduler's [R, C] table into `out` [R, C, D]."""
        size = self.dcp_size
        offsets = _count(size, out.device)
        if size <= _FEW_REPLICAS and block_table.numel() >= _LARGE_TABLE:
            for offset, column in zip(offsets, out.unbind(2), strict=True):
                torch.add(offset, block_table, alpha=size, out=column)
        else:
            torch.add(offsets, block_table.unsqueeze(-1), alpha=size, out=out)

    def slots(
        self,
        block_table: torch.Tensor,
        requests: torch.Tensor,
        positions: torch.Tensor,
        buffers: SlotBuffers,
    ) -> torch.Tensor:
        """Cache rows of `positions`, given the scheduler's table, or -1 in the null block.

        The tables of idle and warm-up steps name only that block, so such steps store nothing.
        """
        slots, offsets, entries, unused = buffers
        columns, page = block_table.shape[1], _scalar(self.rows_per_page, slots.device)
        torch.div(offsets.copy_(positions), page, rounding_mode="trunc", out=entries)
        entries.clamp_(0, columns - 1).add_(requests, alpha=columns)
        torch.index_select(block_table.view(-1), 0, entries, out=slots)
        torch.eq(slots, _scalar(0, slots.device), out=unused)
        torch.add(offsets.remainder_(page), slots, alpha=self.rows_per_page, out=slots)
        return slots.masked_fill_(unused, -1)


@dataclass(frozen=True)
class ShardedLayout:
    """Runs of `interleave` positions are dealt to the ranks in turn."""

    block_size: int
    dcp_size: int
    interleave: int

    @property
    def rows_per_page(self) -> int:
        return self.block_size

    @property
    def gathered(self) -> ReplicatedLayout:
        """The layout of what `in_position_order` returns."""
        return ReplicatedLayout(self.block_size, self.dcp_size)

    def local_picks(self, positions: torch.Tensor, rank: int) -> torch.Tensor:
        """The [T, K] positions that `rank` owns, as local ones, in order and before all -1."""
        run = positions if self.interleave == 1 else positions // self.interleave
        turn = run // self.dcp_size
        kept = (torch.sub(run, turn, alpha=self.dcp_size) == rank) & (positions >= 0)
        if self.interleave == 1:
            return keep_picks(turn, kept)
        return keep_picks(torch.add(positions, turn - run, alpha=self.interleave), kept)

    def picked_slots(
        self, block_table: torch.Tensor, requests: torch.Tensor, positions: torch.Tensor, rank: int
    ) -> torch.Tensor:
        """`local_picks` as rows of the rank's cache."""
        local = self.local_picks(positions, rank)
        return paged_slots(block_table, self.block_size, requests, local)

    def in_position_order(self, shards: torch.Tensor) -> torch.Tensor:
        """Turn every rank's copy of n blocks, [D, n, B, W], into [n * D, B, W]."""
        runs = shards.unflatten(2, (-1, self.interleave))
        return runs.permute(1, 2, 0, 3, 4).contiguous().view(-1, *shards.shape[2:])


CacheLayout = ReplicatedLayout | ShardedLayout


@cache
def _count(size: int, device: torch.device) -> torch.Tensor:
    return torch.arange(size, dtype=torch.int32, device=device)


@cache
def _scalar(value: int, device: torch.device) -> torch.Tensor:
    """torch would wrap and convert a Python number at every call."""
    return torch.full((), value, dtype=torch.int32, device=device)
