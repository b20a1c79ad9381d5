"""The queries of dense attention, as the host describes them."""

from typing import NamedTuple

from torch import Tensor

PAGE = 128
"""The keys in a page. Every chip's dense operator takes this size."""


class DenseRun(NamedTuple):
    """Consecutive queries, of R requests. Lengths mean what they do in a `PagedBatch`."""

    start: int
    query_ends: list[int]  # counted from `start`
    key_lens: list[int]
    page_table: Tensor  # int32 [R, columns]; no two requests share a page

    @property
    def stop(self) -> int:
        return self.start + self.query_ends[-1]
