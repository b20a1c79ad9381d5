"""The sizes that the vendor documents for routing and for the grouped products."""

from collections.abc import Iterator

from vllm_ascend_sfa.ops.limits import Limit, among, at_most
from vllm_ascend_sfa.ops.shapes import OperatorShapes


def gating(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    routing = shapes.routing
    group, left_over = divmod(shapes.num_experts, routing.num_groups)
    size = shapes.num_experts / routing.num_groups
    yield Limit("an expert group's size", f"{size:g}", group > 2 and not left_over, "3, 4, 5, ...")
    padded = -(-group // 32) * 32 * routing.num_groups
    yield at_most("the expert count with each group padded to 32", padded, 2048)
    yield at_most("num_experts_per_tok", routing.top_k, group * routing.top_groups)


def grouped(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    yield at_most("the expert count of a rank", shapes.local_experts, 1024)
    yield at_most("the hidden size", shapes.hidden_size, 65535)
    yield at_most("the expert width", shapes.expert_width, 65535)


def int4(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    """Each size is the inner dimension of one of an expert's two products."""
    yield _multiple("the hidden size", shapes.hidden_size, 64, 18432)
    yield _multiple("the expert width", shapes.expert_width, 64, 18432)


def fused(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    """The first product has at most 10240 outputs, gate and up together."""
    yield at_most("the expert width", shapes.expert_width, 5120)


def whole_nz_tiles(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    yield _multiple("the hidden size", shapes.hidden_size, 16, 65520)
    yield _multiple("the expert width", shapes.expert_width, 16, 65520)


def grouped_dequantising(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    """The alignment is that of torch_npu's page, and the largest size that of CANN's."""
    yield _multiple("the expert width", shapes.expert_width, 64, 3584)


def _multiple(quantity: str, value: int, step: int, largest: int) -> Limit:
    sizes = range(step, largest + 1, step)
    return among(quantity, value, sizes, f"multiples of {step} up to {largest}")
