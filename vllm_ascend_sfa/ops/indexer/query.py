"""The query as the indexers take it."""

from typing import NamedTuple

from torch import Tensor


class IndexerQuery(NamedTuple):
    weights: Tensor  # [T, N]; for an int8 cache fp16, and for an fp8 one bf16
    values: Tensor  # [T, N, 128], in the cache's type
    scales: Tensor | None = None  # [T, N] for an 8-bit cache, in the type of its own scales
