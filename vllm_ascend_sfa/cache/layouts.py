"""Where a request's positions live under decode context parallelism (DCP).

One scheduler block covers `block_size * dcp_size` positions. The main cache keeps this rank's share
of them. The indexer cache keeps them all, as `dcp_size` consecutive blocks.
"""

from dataclasses import dataclass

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

    def expand_table(self, block_table: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Write the [R, C * D] table for the scheduler's [R, C] one into `out`."""
        offsets = torch.arange(self.dcp_size, dtype=out.dtype, device=out.device)
        pages = out.unflatten(1, (-1, self.dcp_size))
        torch.add(offsets, block_table.unsqueeze(-1), alpha=self.dcp_size, out=pages)
        return out

    def slots(
        self, block_table: torch.Tensor, requests: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        """Cache rows of `positions`, given the scheduler's table."""
        return paged_slots(block_table, self.rows_per_page, requests, positions)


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
        run = positions // self.interleave
        local = run // self.dcp_size * self.interleave + positions % self.interleave
        return keep_picks(local, (positions >= 0) & (run % self.dcp_size == rank))

    def in_position_order(self, shards: torch.Tensor) -> torch.Tensor:
        """Turn every rank's copy of n blocks, [D, n, B, W], into [n * D, B, W]."""
        runs = shards.unflatten(2, (-1, self.interleave))
        return runs.permute(1, 2, 0, 3, 4).contiguous().view(-1, *shards.shape[2:])


CacheLayout = ReplicatedLayout | ShardedLayout
