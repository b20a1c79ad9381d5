"""Groups of arguments that the fused operators share."""

from typing import NamedTuple

from torch import Tensor

from vllm_ascend_sfa.cache.formats import ROPE_WIDTH


class Rope(NamedTuple):
    """Dense [T, 64] tables, which hold each token's 32 angles twice."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def of_position_zero(cls, rows: Tensor) -> "Rope":
        """Tables that leave `rows` [T, ...] as they are."""
        shape = rows.shape[0], ROPE_WIDTH
        return cls(rows.new_ones(shape), rows.new_zeros(shape))


class LayerNorm(NamedTuple):
    weight: Tensor  # fp32
    bias: Tensor  # fp32
    epsilon: float
