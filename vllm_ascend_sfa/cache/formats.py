"""What one token's row looks like in the main cache and in the indexer cache."""

from dataclasses import dataclass

import torch

LATENT_WIDTH = 512
ROPE_WIDTH = 64
INDEXER_WIDTH = 128

# The 8-bit main row: 512 quantised values, 64 raw rope values, then one fp32 scale for each tile.
QUANT_TILE = 128
C8_ROPE_OFFSET = LATENT_WIDTH
C8_SCALE_OFFSET = C8_ROPE_OFFSET + 2 * ROPE_WIDTH
C8_ROW_BYTES = C8_SCALE_OFFSET + 4 * (LATENT_WIDTH // QUANT_TILE)

FP8 = torch.float8_e4m3fn
# The 8-bit ("C8") types by the flags' names, and the type of each one's indexer scale.
C8_DTYPES = {"int8": torch.int8, "fp8": FP8, "fp8_e4m3": FP8}
INDEXER_SCALE_DTYPES = {torch.int8: torch.float16, FP8: torch.float32}

Planes = tuple[torch.Tensor, ...]
"""A cache's components in the order of its format, each contiguous [blocks, block size, width]."""


@dataclass(frozen=True)
class Plane:
    name: str
    dtype: torch.dtype
    width: int

    @property
    def bytes_per_token(self) -> int:
        return self.width * self.dtype.itemsize


@dataclass(frozen=True)
class CacheFormat:
    """A resolved row format. Its name, size and views all derive from `planes`."""

    planes: tuple[Plane, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.planes[0].dtype

    @property
    def name(self) -> str:
        return "fp8" if self.dtype == FP8 else str(self.dtype).removeprefix("torch.")

    @property
    def quantised(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def bytes_per_token(self) -> int:
        return sum(plane.bytes_per_token for plane in self.planes)

    def split(self, memory: torch.Tensor, block_size: int) -> Planes:
        """Cut a layer's bytes into one plane after another: A2/A3 operators refuse strides."""
        tokens = memory.numel() // self.bytes_per_token
        parts = memory.view(-1).split([tokens * plane.bytes_per_token for plane in self.planes])
        return tuple(
            part.view(plane.dtype).view(-1, block_size, plane.width)
            for part, plane in zip(parts, self.planes, strict=True)
        )


def main_format(dtype: torch.dtype) -> CacheFormat:
    """Latent and rope planes of a float `dtype`, or the packed 656-byte row for an 8-bit one."""
    if dtype.itemsize == 1:
        return CacheFormat((Plane("packed", dtype, C8_ROW_BYTES),))
    return CacheFormat((Plane("latent", dtype, LATENT_WIDTH), Plane("rope", dtype, ROPE_WIDTH)))


def indexer_format(dtype: torch.dtype) -> CacheFormat:
    """A key plane of `dtype`, followed for an 8-bit one by a plane of scales."""
    keys = Plane("key", dtype, INDEXER_WIDTH)
    if dtype.itemsize == 1:
        return CacheFormat((keys, Plane("scale", INDEXER_SCALE_DTYPES[dtype], 1)))
    return CacheFormat((keys,))


def movable(rows: torch.Tensor) -> torch.Tensor:
    """`rows` in a type that gathers, scatters and collectives take. Few of them take fp8."""
    return rows.view(torch.int8) if rows.dtype == FP8 else rows


def take_rows(plane: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return movable(plane).index_select(0, indices).view(plane.dtype)


def half_dtype(model_dtype: torch.dtype) -> torch.dtype:
    """The 16-bit type of the 8-bit row's rope part and of rotated indexer vectors."""
    return torch.float16 if model_dtype == torch.float16 else torch.bfloat16
