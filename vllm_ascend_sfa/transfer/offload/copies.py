"""Copies between the caches and the host, each direction on a stream of its own.

A few blocks at a time pass through a buffer on the device, where their bytes are adjacent as they
are on the host. So a batch takes one launch, and one copy for each run of adjacent host slots.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.transfer.offload.strips import WORD, Strip

# torch rounds each pinned allocation up to a power of two, so one large one could take double.
_SLAB_BYTES = 2**28


class HostSlots:
    """Room on the host for one strip's part of some blocks."""

    def __init__(self, strip: Strip, count: int) -> None:
        self.strip, width = strip, strip.block_words
        self._per_slab = max(_SLAB_BYTES // (width * WORD.itemsize), 1)
        pins = current_device().pins_memory
        self._slabs = [
            torch.empty(min(self._per_slab, count - first), width, dtype=WORD, pin_memory=pins)
            for first in range(0, count, self._per_slab)
        ]

    def runs(self, slots: np.ndarray) -> Iterator[tuple[slice, torch.Tensor]]:
        """Each part of `slots` that is adjacent in memory, with that memory."""
        breaks = (np.diff(slots) != 1) | (slots[1:] % self._per_slab == 0)
        starts = [0, *(np.flatnonzero(breaks) + 1).tolist()]
        for start, end in zip(starts, [*starts[1:], len(slots)], strict=True):
            slab, first = divmod(int(slots[start]), self._per_slab)
            yield slice(start, end), self._slabs[slab][first : first + end - start]


@dataclass(frozen=True)
class Job:
    done: torch.Event
    size: int
    started: float
    indices: list[torch.Tensor]  # on the host, where the stream has yet to read them


class Lane:
    """One direction."""

    def __init__(self, host: Sequence[HostSlots], buffer_bytes: int, to_host: bool) -> None:
        self._host, self._to_host = host, to_host
        self._device = host[0].strip.rows.device
        self._streams = torch.get_device_module(self._device)
        self._stream = self._streams.Stream()
        with self._streams.stream(self._stream):
            words = max(buffer_bytes // WORD.itemsize, *(each.strip.block_words for each in host))
            self._buffer = torch.empty(words, dtype=WORD, device=self._device)

    def start(self, blocks: np.ndarray, slots: np.ndarray) -> Job:
        """Launch the copies between each block and its slot. Nothing waits for them."""
        started, order = time.perf_counter(), slots.argsort()
        blocks, slots = blocks[order], slots[order]
        indices = [each.strip.rows_of(blocks) for each in self._host]
        if current_device().pins_memory:
            indices = [each.pin_memory() for each in indices]
        # Steps in flight may still write these blocks, or use them for the request that had them.
        self._stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._stream):
            for host, rows in zip(self._host, indices, strict=True):
                rows = rows.to(self._device, non_blocking=True)
                batch = len(self._buffer) // host.strip.block_words
                for first in range(0, len(slots), batch):
                    self._move(host, rows[first : first + batch], slots[first : first + batch])
            done = self._streams.Event()
            done.record()
        words = len(slots) * sum(each.strip.block_words for each in self._host)
        return Job(done, words * WORD.itemsize, started, indices)

    def _move(self, host: HostSlots, rows: torch.Tensor, slots: np.ndarray) -> None:
        cache = host.strip.rows
        staged = self._buffer[: len(slots) * host.strip.block_words]
        by_block, by_row = staged.view(len(slots), -1), staged.view(-1, cache.shape[1])
        if self._to_host:
            torch.index_select(cache, 0, rows.view(-1), out=by_row)
            for part, memory in host.runs(slots):
                memory.copy_(by_block[part], non_blocking=True)
        else:
            for part, memory in host.runs(slots):
                by_block[part].copy_(memory, non_blocking=True)
            cache.index_copy_(0, rows.view(-1), by_row)
