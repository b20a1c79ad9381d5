"""How a candidate states the shapes that it takes, so that others are found at start-up."""

from collections.abc import Container, Iterator
from typing import NamedTuple

import torch

from vllm_ascend_sfa.cache.formats import FP8
from vllm_ascend_sfa.ops.shapes import OperatorShapes

CHIPS = ("A2", "A3", "950")
POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64, 128)


class Limit(NamedTuple):
    quantity: str
    value: object
    holds: bool
    allowed: str


def among(quantity: str, value: object, values: Container[object], allowed: str = "") -> Limit:
    return Limit(quantity, value, value in values, allowed or f"one of {str(values)[1:-1]}")


def at_most(quantity: str, value: int, largest: int) -> Limit:
    return Limit(quantity, value, value <= largest, f"at most {largest}")


def sixteen_bits(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    yield among("the dtype", shapes.dtype, (torch.bfloat16, torch.float16))


def fp8_on_950(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    if shapes.c8 == FP8:
        yield Limit("the cache type", "fp8", chip == "950", "int8")


def no_fp8(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    """The AscendC kernels know only int8."""
    yield Limit("the cache type", "fp8", shapes.c8 != FP8, "only int8")


def paged(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    sizes = range(16, 1025, 16)
    yield among("the block size", shapes.block_size, sizes, "multiples of 16 up to 1024")


def fp8_doubt(shapes: OperatorShapes) -> str | None:
    """fp8 is in CANN's documents, but not in all of torch_npu's."""
    return "fp8" if shapes.c8 == FP8 else None
