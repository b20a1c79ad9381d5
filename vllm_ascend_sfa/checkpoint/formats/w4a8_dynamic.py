"""4-bit experts with a scale for each output, two outputs to a byte."""

from collections.abc import Sequence

import torch

from vllm_ascend_sfa.checkpoint.formats.w8a8_dynamic import scale_tensors
from vllm_ascend_sfa.checkpoint.scheme import (
    ExpertWeights,
    Matrix,
    Scheme,
    Share,
    Stored,
    Tensors,
    parameter,
)
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.ops.experts import RUN_EXPERTS_W4A8
from vllm_ascend_sfa.ops.experts.operands import Int4Weights, int4_weights
from vllm_ascend_sfa.ops.linear import QUANTISE_TOKENS

# ModelSlim sums a down projection's `scale_bias` over this many slices of its inputs.
_SCALE_BIAS_SLICES = 16


def _tensors(matrix: Matrix) -> dict[str, Stored]:
    return {
        "weight": Stored((matrix.outputs // 2, matrix.inputs), (torch.int8,)),
        **scale_tensors(matrix.outputs),
        "scale_bias": Stored((matrix.outputs, _SCALE_BIAS_SLICES if matrix.is_down else 1)),
    }


class Int4Experts(ExpertWeights):
    operators = RUN_EXPERTS_W4A8, QUANTISE_TOKENS

    def __init__(
        self, experts: int, widths: Sequence[int], inputs: int, dtype: torch.dtype
    ) -> None:
        super().__init__(experts, widths, inputs, dtype)
        if widths[0] % 2:
            raise ConfigurationError(
                "W4A8_DYNAMIC experts",
                f"a rank's {widths[0]} rows of each 4-bit expert would split a byte",
                "Add --enable-expert-parallel",
            )
        outputs = sum(widths)
        self.values = parameter(torch.empty(experts, inputs, outputs // 2, dtype=torch.int8))
        self.scales = parameter(torch.zeros(experts, outputs, dtype=torch.int64))
        self.corrections = parameter(torch.empty(experts, outputs, dtype=torch.float32))

    def place(self, expert: int, part: int, share: Share, tensors: Tensors) -> None:
        """The corrections are computed here: `scale_bias` cannot serve more than 16 ranks."""
        device, outputs = self.values.device, self.parts[part]
        packed = share.of_matrix(tensors["weight"]).to(device).mT
        scales = share.of_outputs(tensors["weight_scale"]).to(device, torch.float32).view(-1)
        one = int4_weights(packed, scales)
        self.values[expert, :, outputs.start // 2 : outputs.stop // 2].copy_(packed)
        self.scales[expert, outputs].copy_(one.scales)
        self.corrections[expert, outputs].copy_(one.corrections)

    def operand(self) -> Int4Weights:
        return Int4Weights(self.values, self.scales, self.corrections)


SCHEME = Scheme("W4A8_DYNAMIC", _tensors, experts=Int4Experts)
