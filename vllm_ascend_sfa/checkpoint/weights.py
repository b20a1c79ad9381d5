"""One rank's share of a layer's quantised weights, and how a checkpoint's matrix gets into it."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vllm_ascend_sfa.checkpoint.fp8 import widen
from vllm_ascend_sfa.ops.linear import LINEAR_W8A8, LINEAR_W8A8_STATIC
from vllm_ascend_sfa.ops.operator import Operators
from vllm_ascend_sfa.ops.quantise import quantise
from vllm_ascend_sfa.ops.weights import (
    Int4Experts,
    Int8Experts,
    expert_scale_dtype,
    int4_experts,
    scales_from_bits,
)

# One whole matrix as it is on disk, by the last part of its tensors' names.
Tensors = Mapping[str, Tensor]
Placement = Callable[[Tensors], None]


class Share(NamedTuple):
    """A rank's part of a matrix: a slice of its outputs, or with `of_inputs` of its inputs."""

    rank: int
    ranks: int
    of_inputs: bool

    def of_matrix(self, matrix: Tensor) -> Tensor:
        return matrix.chunk(self.ranks, int(self.of_inputs))[self.rank]

    def of_outputs(self, vector: Tensor) -> Tensor:
        return vector if self.of_inputs else self.of_matrix(vector)


class DynamicLinear(nn.Module):
    """int8 matrices of `widths` outputs each, side by side. Every token gets its own scale."""

    def __init__(self, widths: Sequence[int], inputs: int) -> None:
        super().__init__()
        self._rows = [
            slice(end - n, end) for n, end in zip(widths, accumulate(widths), strict=True)
        ]
        self.values = _parameter(torch.empty(sum(widths), inputs, dtype=torch.int8))
        self.scales = _parameter(torch.empty(sum(widths), dtype=torch.float32))

    def place(self, part: int, share: Share, tensors: Tensors) -> None:
        values, scales = _int8_matrix(tensors, self.values.device)
        self.values[self._rows[part]].copy_(share.of_matrix(values))
        self.scales[self._rows[part]].copy_(share.of_outputs(scales))

    def forward(self, ops: Operators, x: Tensor) -> Tensor:
        return ops[LINEAR_W8A8](x, self.values, self.scales)


class StaticLinear(DynamicLinear):
    """As above, with the activations' step and zero point fixed by calibration."""

    def __init__(self, widths: Sequence[int], inputs: int) -> None:
        super().__init__(widths, inputs)
        self.bias = _parameter(torch.zeros(sum(widths), dtype=torch.int32))
        self.steps = _parameter(torch.empty(len(widths), 1, dtype=torch.float32))
        self.zero_points = _parameter(torch.zeros(len(widths), 1, dtype=torch.int32))
        self._calibrations: set[tuple[float, int]] = set()

    def place(self, part: int, share: Share, tensors: Tensors) -> None:
        weight, scales, rows = tensors["weight"], tensors["deq_scale"], self._rows[part]
        step, zero_point = float(tensors["input_scale"]), int(tensors["input_offset"])
        if scales.dtype == torch.int64:
            scales = scales_from_bits(scales)
        self.values[rows].copy_(share.of_matrix(weight))
        self.scales[rows].copy_(share.of_outputs(scales))
        self.bias[rows].copy_(_bias_share(weight, tensors["quant_bias"], zero_point, share))
        self.steps[part].fill_(step)
        self.zero_points[part].fill_(zero_point)
        self._calibrations.add((step, zero_point))

    def forward(self, ops: Operators, x: Tensor) -> Tensor:
        # Matrices with one input are normally calibrated alike, and then share a product.
        spans = self._rows if len(self._calibrations) > 1 else [slice(None)]
        outputs = [
            ops[LINEAR_W8A8_STATIC](x, self.values[rows], self.scales[rows], self.bias[rows], *each)
            for rows, *each in zip(spans, self.steps, self.zero_points, strict=False)
        ]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


class Int8Stack(nn.Module):
    """One projection of every local expert, made of `parts` matrices of `width` outputs."""

    def __init__(
        self, experts: int, parts: int, width: int, inputs: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        shape = experts, parts, width
        self.values = _parameter(torch.empty(*shape, inputs, dtype=torch.int8))
        self.scales = _parameter(torch.empty(shape, dtype=expert_scale_dtype(dtype)))

    def place(self, expert: int, part: int, share: Share, tensors: Tensors) -> None:
        values, scales = _int8_matrix(tensors, self.values.device)
        self.values[expert, part].copy_(share.of_matrix(values))
        self.scales[expert, part].copy_(share.of_outputs(scales))

    def forward(self) -> Int8Experts:
        return Int8Experts(self.values.flatten(1, 2), self.scales.flatten(1))


class Int4Stack(nn.Module):
    def __init__(
        self, experts: int, parts: int, width: int, inputs: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.values = _parameter(torch.empty(experts, inputs, parts, width // 2, dtype=torch.int8))
        self.scales = _parameter(torch.zeros(experts, parts, width, dtype=torch.int64))
        self.corrections = _parameter(torch.empty(experts, parts, width, dtype=torch.float32))

    def place(self, expert: int, part: int, share: Share, tensors: Tensors) -> None:
        """The corrections are computed here: `scale_bias` cannot serve more than 16 ranks."""
        device = self.values.device
        packed = share.of_matrix(tensors["weight"]).to(device).mT
        scales = share.of_outputs(tensors["weight_scale"]).to(device, torch.float32).view(1, -1)
        one = int4_experts(packed.unsqueeze(0), scales)
        self.values[expert, :, part].copy_(packed)
        self.scales[expert, part].copy_(one.scales[0, 0])
        self.corrections[expert, part].copy_(one.corrections[0])

    def forward(self) -> Int4Experts:
        scales = self.scales.flatten(1).unsqueeze(1)
        return Int4Experts(self.values.flatten(2), scales, self.corrections.flatten(1))


def _int8_matrix(tensors: Tensors, device: torch.device) -> tuple[Tensor, Tensor]:
    """Values [N, K] and scales [N]. FP8 is requantised whole, so that no layout changes it."""
    if "weight_scale_inv" not in tensors:
        return tensors["weight"], tensors["weight_scale"].view(-1)
    values, scales = quantise(widen(tensors["weight"], tensors["weight_scale_inv"], device))
    return values, scales.view(-1)


def _bias_share(weight: Tensor, bias: Tensor, zero_point: int, share: Share) -> Tensor:
    """Shares of the inputs get biases that sum to `quant_bias`, so it is added once.

    Each cancels the zero point in its own inputs. With the whole bias on one rank, the ranks'
    results would carry large terms that cancel only after they have been rounded to 16 bits.
    """
    if not share.of_inputs:
        return share.of_outputs(bias)
    if share.rank:
        return -zero_point * share.of_matrix(weight).sum(1, dtype=torch.int32)
    others = weight[:, weight.shape[1] // share.ranks :]
    return bias.to(weight.device) + zero_point * others.sum(1, dtype=torch.int32)


def _parameter(data: Tensor) -> nn.Parameter:
    return nn.Parameter(data, requires_grad=False)
