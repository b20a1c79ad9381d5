"""The planes of many layers as one table, so that one launch reaches a block in all of them.

A block is one run of bytes in each plane: 183 runs in DeepSeek-V3.2. Copying each by itself would
take the host longer than the bytes take the bus. But the layers of one format lie side by side, and
all their runs start at multiples of one size. In rows of that size, a block is a list of indices:

    rows:     0 1   2 3   4 5 | 6 | 7 | 8 | 9 10  11 12  13 14 | 15 | 16 | 17
    layer 0:  latent 0, 1, 2  | rope      | layer 1: latent    | rope
    block 1:        2 3           7                11 12              16
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import gcd

import numpy as np
import torch

# A2 and A3 scatter 8-bit values only on the AI-CPU.
WORD = torch.int32
# So that no kernel needs more than 32 bits for an element's offset.
_LONGEST_STRIP_BYTES = (2**31 - 1) * WORD.itemsize


class Strip:
    def __init__(self, planes: Sequence[torch.Tensor]) -> None:
        """Each plane is [blocks, bytes]. They share one storage, and come by address."""
        first, last = planes[0], planes[-1]
        offsets = [plane.data_ptr() - first.data_ptr() for plane in planes]
        pages = [plane.shape[1] for plane in planes]
        row_bytes = gcd(*offsets, *pages)
        memory = first.as_strided((offsets[-1] + last.nbytes,), (1,))
        self.rows = memory.view(WORD).view(-1, row_bytes // WORD.itemsize)
        self.block_words = sum(pages) // WORD.itemsize
        counts = [page // row_bytes for page in pages]
        starts = [offset // row_bytes for offset in offsets]
        self._rows_of_block_zero = np.concatenate(
            [start + np.arange(count) for start, count in zip(starts, counts, strict=True)]
        )
        self._steps = np.repeat(counts, counts)

    def rows_of(self, blocks: np.ndarray) -> torch.Tensor:
        """On the host: [blocks, rows in a block]."""
        return torch.from_numpy(self._rows_of_block_zero + blocks[:, None] * self._steps)


def strips_of(layers: Sequence[Sequence[torch.Tensor]], most_block_bytes: int) -> list[Strip]:
    """From the planes of each layer. Layers that lie over the same memory count once."""
    by_format: dict[tuple[int, ...], dict[int, torch.Tensor]] = defaultdict(dict)
    for planes in layers:
        pages = tuple(plane.shape[1] for plane in planes)
        by_format[pages] |= {plane.data_ptr(): plane for plane in planes}
    return [
        Strip(part)
        for planes in by_format.values()
        for part in _cut([planes[address] for address in sorted(planes)], most_block_bytes)
    ]


def _cut(planes: list[torch.Tensor], most_block_bytes: int) -> Iterator[list[torch.Tensor]]:
    part: list[torch.Tensor] = []
    for plane in planes:
        if part and (
            sum(each.shape[1] for each in (*part, plane)) > most_block_bytes
            or plane.data_ptr() + plane.nbytes - part[0].data_ptr() > _LONGEST_STRIP_BYTES
        ):
            yield part
            part = []
        part.append(plane)
    yield part
