"""Collectives over HCCL or gloo, through torch.distributed."""

from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.base_device_communicator import (
    All2AllManagerBase,
    DeviceCommunicatorBase,
)


class AscendSFACommunicator(DeviceCommunicatorBase):
    """HCCL takes only contiguous tensors, and a graph must be able to hold every collective."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_all2all:
            # The runner asks this about fault tolerance. The MoE layer exchanges tokens itself.
            self.all2all_manager = All2AllManagerBase(self.cpu_group)

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        return super().all_reduce(input_.contiguous())

    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        # vLLM's two collectives go by names that torch has deprecated, and warn.
        dim %= input_.dim()
        gathered = input_.new_empty(self.world_size * input_.shape[0], *input_.shape[1:])
        dist.all_gather_single(gathered, input_.contiguous(), group=self.device_group)
        by_rank = gathered.view(self.world_size, *input_.shape)
        return by_rank.movedim(0, dim).flatten(dim, dim + 1)

    def reduce_scatter(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        shares = input_.movedim(dim, 0)
        if input_.is_cpu:
            # gloo copies its result out of a private buffer while the caller waits, and a graph
            # would replay that copy with the data of the capture.
            share = self.all_to_all_single(shares).unflatten(0, (self.world_size, -1)).sum(0)
        else:
            share = shares.new_empty(shares.shape[0] // self.world_size, *shares.shape[1:])
            dist.reduce_scatter_single(share, shares.contiguous(), group=self.device_group)
        return share.movedim(0, dim).contiguous()
