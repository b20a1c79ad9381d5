"""The sizes that the vendor's dispatch and combine take, and the HCCL buffer that they need.

Where op-plugin's two pages and CANN's tiling code differ, these are what all of them allow.
"""

from collections.abc import Iterator

from vllm_ascend_sfa.ops.limits import Limit, among, at_most
from vllm_ascend_sfa.ops.shapes import OperatorShapes

_MB = 2**20
# What the operators keep for their own state.
_FIXED_BYTES = {"A2": 4 * _MB, "A3": 2 * _MB, "950": 10 * _MB}


def most_tokens(chip: str) -> int:
    return 256 if chip == "A2" else 512


def sizes(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    ranks, hidden = shapes.ep_size, shapes.hidden_size
    if chip == "A2":
        yield among("the EP size", ranks, (16, 32, 64, 128, 256))
        yield among("the hidden size", hidden, range(32, 7169, 32), "multiples of 32 up to 7168")
        yield at_most("the expert count of a rank", shapes.local_experts, 24)
    else:
        yield among("the EP size", ranks, range(2, 769), "2 to 768")
        yield among("the hidden size", hidden, range(1024, 8193), "1024 to 8192")
    yield at_most("the expert count", ranks * shapes.local_experts, 512 if chip == "A2" else 1024)
    yield at_most("num_experts_per_tok", shapes.routing.top_k, 16)
    yield at_most("a rank's token count", shapes.dispatched_tokens, most_tokens(chip))


def buffer_megabytes(shapes: OperatorShapes, chip: str, tokens: int) -> int:
    """The least HCCL_BUFFSIZE at which each rank may dispatch this many tokens."""
    return -(-(tokens * _bytes_for_a_token(shapes, chip) + _FIXED_BYTES[chip]) // _MB)


def tokens_that_fit(shapes: OperatorShapes, chip: str, megabytes: int) -> int:
    return max(megabytes * _MB - _FIXED_BYTES[chip], 0) // _bytes_for_a_token(shapes, chip)


def _bytes_for_a_token(shapes: OperatorShapes, chip: str) -> int:
    """Rows have room for 16 bits even when they travel in 8, and there are two of each."""
    row, top_k = 2 * shapes.hidden_size, shapes.routing.top_k
    if chip == "A2":
        return 2 * shapes.ep_size * min(shapes.local_experts, top_k) * row
    arriving = shapes.ep_size * shapes.local_experts * _aligned(_aligned(row, 32) + 64, 512)
    return 2 * (arriving + top_k * _aligned(row, 512))


def _aligned(size: int, step: int) -> int:
    return -(-size // step) * step
