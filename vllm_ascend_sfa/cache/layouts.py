"""Where a request's positions live under decode context parallelism (DCP).

One scheduler block covers `block_size * dcp_size` positions. The main cache keeps this rank's share
of them. The indexer cache keeps them all, as `dcp_size` consecutive blocks.
"""

from dataclasses import dataclass
from functools import cache

import torch

from vllm_ascend_sfa.cache.batch import keep_picks, paged_slots


@dataclass(frozen=True)
class ReplicatedLayout:
    """Scheduler block b holds blocks b*D to b*D + D - 1, in position order, on every rank."""

    block_size: int
    dcp_size: int

    @property
    def rows_per_page(self) -> int:
        return self.block_size * self.dcp_size

    def expand_table(
        self, block_table: torch.Tensor, scratch: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Write the blocks of each page of the scheduler's [R, C] table into `out` [R, C, D].

        `scratch` is [R, C]. Writing one replica at a time would stride two axes of `out`, which
        only the AI-CPU can do.
        """
        first_blocks = torch.mul(block_table, _scalar(self.dcp_size, out.device), out=scratch)
        torch.add(first_blocks.unsqueeze(-1), _count(self.dcp_size, out.device), out=out)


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
        kept = (run - turn * self.dcp_size == rank) & (positions >= 0)
        if self.interleave == 1:
            return keep_picks(turn, kept)
        return keep_picks(positions + (turn - run) * self.interleave, kept)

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
