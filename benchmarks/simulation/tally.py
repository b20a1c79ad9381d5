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
    peak_bytes: int = 0  # of tensors, above those that were alive as the layer began


class Tally:
    """Outside the counted layer, counts go to a record that nobody reads."""

    def __init__(self) -> None:
        self.counts = LayerCounts()
        self.finished: list[LayerCounts] = []
        self._bytes_before = 0

    def begin(self, *_: object) -> None:
        self.counts = LayerCounts()
        torch.npu.reset_peak_memory_stats()
        self._bytes_before = torch.npu.memory_allocated()

    def end(self, *_: object) -> None:
        self.counts.peak_bytes = torch.npu.max_memory_allocated() - self._bytes_before
        self.finished.append(self.counts)
        self.counts = LayerCounts()

    def send(self, collective: str, size: int, group: object) -> None:
        self.counts.messages.append(Message(collective, size, group))


tally = Tally()
