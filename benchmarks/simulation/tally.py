"""What the counted layer hands to collectives and to the vendor's operators."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch


class Message(NamedTuple):
    collective: str
    size: int  # the bytes that leave the rank
    group: object


@dataclass
class LayerCounts:
    messages: list[Message] = field(default_factory=list)
    picked_rows: int = 0  # that the attention fetches from the cache
    choices: torch.Tensor | None = None  # the experts of each token that this rank has routed
    expert_rows: list[int] = field(default_factory=list)  # in each buffer that the experts get
    host_reads: int = 0


class Tally:
    """`counted` and `peak_bytes` are those of the last forward pass."""

    def __init__(self) -> None:
        self.counts = LayerCounts()  # outside the counted layer, a record that nobody reads
        self.counted = LayerCounts()
        self.peak_bytes = self._bytes_before = 0

    def watch(self, model: torch.nn.Module, layer: torch.nn.Module) -> None:
        model.register_forward_pre_hook(self._begin_pass)
        layer.register_forward_pre_hook(self._begin_layer)
        layer.register_forward_hook(self._end_layer)
        model.register_forward_hook(self._end_pass)

    def send(self, collective: str, size: int, group: object) -> None:
        self.counts.messages.append(Message(collective, size, group))

    def _begin_pass(self, *_: object) -> None:
        torch.npu.reset_peak_memory_stats()
        self._bytes_before = torch.npu.memory_allocated()

    def _begin_layer(self, *_: object) -> None:
        self.counts = LayerCounts()

    def _end_layer(self, *_: object) -> None:
        self.counted, self.counts = self.counts, LayerCounts()

    def _end_pass(self, *_: object) -> None:
        self.peak_bytes = torch.npu.max_memory_allocated() - self._bytes_before


tally = Tally()
