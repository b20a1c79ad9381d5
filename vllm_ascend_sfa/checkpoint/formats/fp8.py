"""The official releases: e4m3 values with a scale for each block, requantised to int8 at load."""

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import FP8
from vllm_ascend_sfa.checkpoint.formats.w8a8_dynamic import DynamicLinear, Int8Experts
from vllm_ascend_sfa.checkpoint.scheme import Matrix, Scheme, Share, Stored, Tensors, not_finite
from vllm_ascend_sfa.ops.quantise import quantise

BLOCK = 128


def _tensors(matrix: Matrix) -> dict[str, Stored]:
    blocks = -(-matrix.outputs // BLOCK), -(-matrix.inputs // BLOCK)
    return {
        "weight": Stored((matrix.outputs, matrix.inputs), (FP8,)),
        "weight_scale_inv": Stored(blocks, fault=not_finite),
    }


def widen(weight: Tensor, block_scales: Tensor, device: torch.device) -> Tensor:
    """The fp32 matrix. Its bytes are looked up on `device`, which is far faster than a host."""
    table = torch.arange(256, dtype=torch.uint8, device="cpu").view(FP8).float().to(device)
    codes = weight.view(torch.uint8).to(device).int()
    values = table.index_select(0, codes.view(-1)).view(weight.shape)
    rows, columns = (torch.arange(size, device=device) // BLOCK for size in weight.shape)
    scales = block_scales.to(device, torch.float32)
    return values.mul_(scales.index_select(1, columns).index_select(0, rows))


def _as_int8(tensors: Tensors, device: torch.device) -> Tensors:
    """The whole matrix is requantised, so that no parallel layout changes it."""
    values, scales = quantise(widen(tensors["weight"], tensors["weight_scale_inv"], device))
    return {"weight": values, "weight_scale": scales}


class Fp8Linear(DynamicLinear):
    def place(self, part: int, share: Share, tensors: Tensors) -> None:
        super().place(part, share, _as_int8(tensors, self.values.device))


class Fp8Experts(Int8Experts):
    def place(self, expert: int, part: int, share: Share, tensors: Tensors) -> None:
        super().place(expert, part, share, _as_int8(tensors, self.values.device))


# In lower case, which no description can name: config.json declares this format.
SCHEME = Scheme("fp8", _tensors, linear=Fp8Linear, experts=Fp8Experts)
