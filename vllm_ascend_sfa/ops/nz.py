"""NZ, the tiled layout in which an NPU's matrix unit reads a weight without rearranging it."""

import importlib

import torch
from torch import Tensor

_FRACTAL_NZ = 29
_ROWS_IN_TILE = 16
_BYTES_IN_TILE_ROW = 32


def fills_tiles(rows: int, columns: int, dtype: torch.dtype) -> bool:
    return rows % _ROWS_IN_TILE == 0 and columns * dtype.itemsize % _BYTES_IN_TILE_ROW == 0


def as_nz(weight: Tensor) -> Tensor:
    """The same matrices with the same shape. Only products may read them: a slice is a copy.

    Those that would need padding stay plain, so a weight takes the same memory either way.
    """
    rows, columns = weight.shape[-2:]
    if weight.dtype == torch.float32 or not fills_tiles(rows, columns, weight.dtype):
        return weight.contiguous()
    # Without this switch, torch_npu warns and keeps the plain layout.
    importlib.import_module("torch_npu").npu.set_option({"ALLOW_INTERNAL_FORMAT": "enable"})
    return torch.ops.npu.npu_format_cast(weight.contiguous(), _FRACTAL_NZ)
