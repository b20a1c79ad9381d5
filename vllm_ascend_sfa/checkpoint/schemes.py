"""The ways in which a matrix is stored, and the tensors that each puts on disk."""

from enum import StrEnum
from typing import NamedTuple

import torch

from vllm_ascend_sfa.cache.formats import FP8

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP8_BLOCK = 128
# ModelSlim sums a down projection's `scale_bias` over this many slices of its inputs.
_SCALE_BIAS_SLICES = 16


class Scheme(StrEnum):
    """All but FP8 are spelled as in ModelSlim's description."""

    FLOAT = "FLOAT"
    W8A8 = "W8A8"
    W8A8_DYNAMIC = "W8A8_DYNAMIC"
    W4A8_DYNAMIC = "W4A8_DYNAMIC"
    FP8 = "FP8"


LINEAR_OPERATORS = {
    Scheme.W8A8: "linear_w8a8_static",
    Scheme.W8A8_DYNAMIC: "linear_w8a8",
    Scheme.FP8: "linear_w8a8",
}
EXPERT_OPERATORS = {
    Scheme.FLOAT: "run_experts",
    Scheme.W8A8_DYNAMIC: "run_experts_w8a8",
    Scheme.W4A8_DYNAMIC: "run_experts_w4a8",
    Scheme.FP8: "run_experts_w8a8",
}


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...] = FLOATS
    required: bool = True


def stored_tensors(scheme: Scheme, outputs: int, inputs: int, is_down: bool) -> dict[str, Stored]:
    """The tensors of one matrix, by the last part of their names."""
    int8, column = (torch.int8,), Stored((outputs, 1))
    match scheme:
        case Scheme.FLOAT:
            return {"weight": Stored((outputs, inputs))}
        case Scheme.W8A8:
            return {
                "weight": Stored((outputs, inputs), int8),
                "input_scale": Stored((1,)),
                "input_offset": Stored((1,), (*FLOATS, torch.int8)),
                "deq_scale": Stored((outputs,), (torch.float32, torch.int64)),
                "quant_bias": Stored((outputs,), (torch.int32,)),
                # Older writers add these. `deq_scale` already has the scale in it.
                "weight_scale": column._replace(required=False),
                "weight_offset": column._replace(required=False),
            }
        case Scheme.W8A8_DYNAMIC:
            weight = Stored((outputs, inputs), int8)
            return {"weight": weight, "weight_scale": column, "weight_offset": column}
        case Scheme.W4A8_DYNAMIC:
            return {
                "weight": Stored((outputs // 2, inputs), int8),
                "weight_scale": column,
                "weight_offset": column,
                "scale_bias": Stored((outputs, _SCALE_BIAS_SLICES if is_down else 1)),
            }
        case Scheme.FP8:
            blocks = (-(-outputs // FP8_BLOCK), -(-inputs // FP8_BLOCK))
            return {"weight": Stored((outputs, inputs), (FP8,)), "weight_scale_inv": Stored(blocks)}
