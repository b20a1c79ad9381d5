"""Steps of equal requests, described as vLLM's runner describes them to a metadata builder."""

from typing import NamedTuple

import numpy as np
import torch
from vllm.v1.attention.backend import CommonAttentionMetadata

BLOCK_SIZE = 128


class Load(NamedTuple):
    requests: int
    queries: int
    context: int
    max_model_len: int
    dcp_size: int

    @property
    def step(self) -> str:
        return "decode" if self.queries == 1 else "prefill"

    @property
    def columns(self) -> int:
        return -(-self.max_model_len // (BLOCK_SIZE * self.dcp_size))

    def describe(self, device: torch.device) -> CommonAttentionMetadata:
        """For the first rank, with an interleave of one block, which is all that upstream has."""
        count, page = self.requests, BLOCK_SIZE * self.dcp_size
        used = -(-self.context // page)
        table = np.zeros((count, self.columns), np.int32)
        table[:, :used] = np.random.default_rng(0).permutation(count * used).reshape(count, -1) + 1
        positions = np.arange(self.context - self.queries, self.context)
        rows = table[:, positions // page] * BLOCK_SIZE + positions % BLOCK_SIZE
        slots = np.where(positions % page < BLOCK_SIZE, rows, -1).astype(np.int32)
        starts = torch.arange(count + 1, dtype=torch.int32) * self.queries
        lens = torch.full((count,), self.context, dtype=torch.int32)
        return CommonAttentionMetadata(
            query_start_loc=starts.to(device, copy=True),
            query_start_loc_cpu=starts,
            seq_lens=lens.to(device, copy=True),
            seq_lens_cpu_upper_bound=lens,
            num_reqs=count,
            num_actual_tokens=count * self.queries,
            max_query_len=self.queries,
            max_seq_len=self.context,
            block_table_tensor=torch.tensor(table, device=device),
            slot_mapping=torch.tensor(slots.reshape(-1), device=device),
            positions=torch.tensor(np.tile(positions, count), device=device),
            is_prefilling=torch.full((count,), self.queries > 1),
            req_idx=np.arange(count),
        )


def host_tensors(common: CommonAttentionMetadata) -> list[torch.Tensor]:
    return [common.query_start_loc_cpu, common.seq_lens_cpu_upper_bound, common.is_prefilling]
