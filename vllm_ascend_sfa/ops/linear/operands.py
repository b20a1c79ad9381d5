"""int8 operands. T is tokens, K inputs, N outputs and E experts."""

from typing import NamedTuple

from torch import Tensor

from vllm_ascend_sfa.ops.nz import as_nz


class Int8Rows(NamedTuple):
    """Activations that are already rounded. A quantised linear layer takes them in place of x."""

    values: Tensor  # int8 [T, K]
    scales: Tensor | None  # fp32 [T], or None after a static layer's own step and zero point

    @property
    def ndim(self) -> int:
        """vLLM's linear layers ask for it before they pass their input on."""
        return self.values.ndim


class Int8Weights(NamedTuple):
    """As they are loaded, the values are a transposed view. `prepare` keeps the shapes."""

    values: Tensor  # int8 [K, N] or [E, K, N]
    scales: Tensor  # [N] or [E, N]


def in_rows(weights: Int8Weights) -> Int8Weights:
    return weights._replace(values=weights.values.contiguous())


def in_nz(weights: Int8Weights) -> Int8Weights:
    return weights._replace(values=as_nz(weights.values))
