"""A torch.distributed backend that stands for all the other ranks.

Every peer is a mirror of this rank: it has as many tokens, and routes them to the same experts. So
what a peer would send is known from what this rank sends.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.simulation.memory import SMALL, on_host
from benchmarks.simulation.tally import tally


class _Done(dist.Work):
    def wait(self, *timeout: object) -> bool:
        return True


class Peers(dist.ProcessGroup):
    """Bytes are those that leave this rank: on a ring, or straight to each peer."""

    def __init__(self, options: Any, backend_options: object) -> None:
        super().__init__(options.group_rank, options.group_size)
        self._name, self._others = options.group_id, options.group_size - 1

    def allreduce(self, tensors: list[Tensor], options: object = None) -> _Done:
        (tensor,) = tensors
        return self._sent("all_reduce", tensor, 2 * tensor.nbytes * self._others // self.size())

    def all_gather_single(self, out: Tensor, own: Tensor, options: object = None) -> _Done:
        _answer(out, own)
        return self._sent("all_gather", own, own.nbytes * self._others)

    def allgather(self, outs: list[list[Tensor]], owns: list[Tensor], options: object) -> _Done:
        (own,) = owns
        for out in outs[0]:
            _answer(out, own)
        return self._sent("all_gather", own, own.nbytes * self._others)

    def reduce_scatter_single(self, out: Tensor, whole: Tensor, options: object = None) -> _Done:
        return self._sent("reduce_scatter", whole, whole.nbytes - out.nbytes)

    def all_to_all_single(
        self,
        out: Tensor,
        rows: Tensor,
        received: Sequence[int],
        sent: Sequence[int],
        options: object = None,
    ) -> _Done:
        sent = sent or [len(rows) // self.size()] * self.size()
        if sum(sent) != len(rows) or (received and sum(received) != len(out)):
            raise ValueError("The sizes of an all-to-all do not add up to its tensors")
        kept = rows.split(list(sent))[self.rank()]
        if received and received[self.rank()] != len(kept):
            raise ValueError("A rank expects other rows from itself than it sends")
        if len(out) == len(kept) * self.size():
            _answer(out, kept)
        return self._sent("all_to_all", rows, rows.nbytes - kept.nbytes)

    def broadcast(self, tensors: list[Tensor], options: object = None) -> _Done:
        return self._sent("broadcast", tensors[0], tensors[0].nbytes)

    def barrier(self, opts: object = None) -> _Done:
        return _Done()

    def _sent(self, collective: str, tensor: Tensor, size: int) -> _Done:
        if not tensor.is_cpu:
            tally.send(collective, size, self)
        return _Done()

    def getBackendName(self) -> str:
        return "peers"

    def getGroupName(self) -> str:
        return self._name

    def _get_backend(self, device: torch.device) -> "Peers":
        return self

    def get_hccl_comm_name(self, rank: int, *args: object, **kwargs: object) -> str:
        return self._name


def _answer(out: Tensor, from_each: Tensor) -> None:
    """Rows of tokens are large, or floats, and have no values here."""
    is_counts = from_each.numel() <= SMALL and not from_each.is_floating_point()
    if from_each.numel() and (from_each.is_cpu or is_counts):
        on_host(out).view(-1, from_each.numel()).copy_(on_host(from_each).flatten())


def join_peers(ranks: int) -> None:
    """Become the first of so many ranks. vLLM then forms its groups as it always does."""
    for backend, device in (("gloo", "cpu"), ("hccl", "npu")):
        dist.Backend.register_backend(backend, Peers, extended_api=True, devices=[device])
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=ranks)
