"""Where a request's positions live under decode context parallelism (DCP).

One scheduler block covers `block_size * dcp_size` positions. The main cache keeps this rank's share
of them. The indexer cache keeps them all, as `dcp_size` consecutive blocks.
"""

from dataclasses import dataclass

import torch

from vllm_ascend_sfa.cache.batch import keep_picks, paged_slots
from vllm_ascend_sfa.cache.constants import counting, scalar


@dataclass(frozen=True)
class ReplicatedLayout:
    """Scheduler block b holds blocks b*D to b*D + D - 1, in position order, on every rank."""

    block_size: int
    dcp_size: int

    @property
    def rows_per_page(self) -> int:
        return self.block_size * self.dcp_size

    def expand_table(self, block_table: torch.Tensor, out: torch.Tensor) -> None:
        """Write the blocks of each page of the scheduler's [R, C] table into `out` [R, C, D].

        Writing one replica at a time would stride two axes of `out`, which only the AI-CPU can do.
        """
        replicas, size = counting(self.dcp_size, out.device), scalar(self.dcp_size, out.device)
        torch.addcmul(replicas, block_table.unsqueeze(-1), size, out=out)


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
