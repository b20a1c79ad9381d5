"""The shapes that the vendor documents for each operator, so that others are found at start-up."""

from collections.abc import Container, Iterator
from typing import NamedTuple

import torch

from vllm_ascend_sfa.cache.formats import FP8
from vllm_ascend_sfa.ops.shapes import OperatorShapes

CHIPS = ("A2", "A3", "950")

_TAKE_FP32 = ("rms_norm", "add_rms_norm", "write_rows", "route_experts", "run_experts")
_POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64, 128)
_LARGE_TOP_K = range(3072, 8193, 1024)


class _Limit(NamedTuple):
    quantity: str
    value: object
    holds: bool
    allowed: str


def unsupported(name: str, shapes: OperatorShapes, chip: str) -> str | None:
    """Why `chip` cannot run the Ascend operator `name` on these shapes, if it cannot."""
    if chip not in CHIPS:
        return f"the limits of chip {chip} are not known"
    if shapes.windowed and name.startswith("select_topk"):
        return "the vendor's indexer cannot serve the layers that have a window"
    broken = [
        f"{limit.quantity} is {limit.value}, and {chip} takes {limit.allowed}"
        for limit in _limits(name, shapes, chip)
        if not limit.holds
    ]
    return "; ".join(broken) or None


def _limits(name: str, shapes: OperatorShapes, chip: str) -> Iterator[_Limit]:
    if name not in _TAKE_FP32:
        yield _among("the dtype", shapes.dtype, (torch.bfloat16, torch.float16))
    if shapes.c8_dtype(name) == FP8:
        yield _Limit("the cache type", "fp8", chip == "950", "int8")
    if name.startswith(("select_topk", "sparse_attention")):
        sizes = range(16, 1025, 16)
        yield _among("the block size", shapes.block_size, sizes, "multiples of 16 up to 1024")

    if name.startswith("select_topk"):
        yield from _indexer_limits(shapes, chip, c8=name.endswith("_c8"))
    elif name.startswith("sparse_attention"):
        yield _head_limit("the head count of a rank", shapes.heads, chip, name.endswith("_c8"))
    elif name.startswith("partial_attention"):
        # Both variants end in the float operator.
        heads = shapes.dcp_heads or shapes.heads
        yield _head_limit("the head count of a DCP group", heads, chip, c8=False)
    elif name == "route_experts":
        yield from _routing_limits(shapes)
    elif name.startswith("run_experts"):
        yield _at_most("the expert count of a rank", shapes.local_experts, 1024)
        yield _at_most("the hidden size", shapes.hidden_size, 65535)
        yield _at_most("the expert width", shapes.expert_width, 65535)
        if name == "run_experts_w4a8":
            yield from _int4_limits(shapes)


def _int4_limits(shapes: OperatorShapes) -> Iterator[_Limit]:
    """Each size is the inner dimension of one of an expert's two products."""
    sizes, allowed = range(64, 18433, 64), "multiples of 64 up to 18432"
    yield _among("the hidden size", shapes.hidden_size, sizes, allowed)
    yield _among("the expert width", shapes.expert_width, sizes, allowed)


def _indexer_limits(shapes: OperatorShapes, chip: str, c8: bool) -> Iterator[_Limit]:
    if chip == "950":
        yield _among("index_n_heads", shapes.indexer_heads, (8, 16, 24, 32, 64))
    else:
        yield _at_most("index_n_heads", shapes.indexer_heads, 64)
    if c8:
        yield _at_most("index_topk", shapes.top_k, 2048)
    elif shapes.top_k > 2048:
        allowed = "at most 2048, or multiples of 1024 up to 8192"
        yield _among("index_topk", shapes.top_k, _LARGE_TOP_K, allowed)


def _head_limit(quantity: str, heads: int, chip: str, c8: bool) -> _Limit:
    if chip != "950":
        return _among(quantity, heads, _POWERS_OF_TWO)
    if c8:
        return _among(quantity, heads, sorted((*_POWERS_OF_TWO, 48)))
    return _at_most(quantity, heads, 128)


def _routing_limits(shapes: OperatorShapes) -> Iterator[_Limit]:
    routing = shapes.routing
    group, left_over = divmod(shapes.num_experts, routing.num_groups)
    size = shapes.num_experts / routing.num_groups
    yield _Limit("an expert group's size", f"{size:g}", group > 2 and not left_over, "3, 4, 5, ...")
    padded = -(-group // 32) * 32 * routing.num_groups
    yield _at_most("the expert count with each group padded to 32", padded, 2048)
    yield _at_most("num_experts_per_tok", routing.top_k, group * routing.top_groups)


def _among(quantity: str, value: object, values: Container[object], allowed: str = "") -> _Limit:
    return _Limit(quantity, value, value in values, allowed or f"one of {str(values)[1:-1]}")


def _at_most(quantity: str, value: int, largest: int) -> _Limit:
    return _Limit(quantity, value, value <= largest, f"at most {largest}")
