"""The layers that the vendor's prolog takes, after its page in op-plugin."""

from collections.abc import Iterator

import torch

from vllm_ascend_sfa.ops.limits import POWERS_OF_TWO, Limit, among, paged
from vllm_ascend_sfa.ops.shapes import OperatorShapes

ROUNDED_BY_TOKEN = "W8A8_DYNAMIC", "fp8"
"""The weight schemes that run as int8, on inputs with a scale for each token."""

_HIDDEN_SIZES = 1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192


def prolog_limits(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    yield among("the dtype", shapes.dtype, (torch.bfloat16,), "only bfloat16")
    yield among("hidden_size", shapes.hidden_size, _HIDDEN_SIZES)
    yield among("q_lora_rank", shapes.query_rank, (1536, 2048))
    yield among("qk_nope_head_dim", shapes.key_width, (128, 192))
    yield among("the head count of a rank", shapes.heads, POWERS_OF_TWO)
    yield from paged(shapes, chip)
    # It stores the rows of its own tokens, and a PCP rank must store those of all.
    yield among("the PCP size", shapes.pcp_size, (1,), "only 1")
    yield among("the main cache", shapes.main_c8, (None, torch.int8), "bfloat16 or int8")

    down, up, indexer = shapes.prolog_schemes
    either = "FLOAT", *ROUNDED_BY_TOKEN
    yield among("q_a_proj", down, either, "FLOAT or W8A8_DYNAMIC")
    if down in ROUNDED_BY_TOKEN:
        yield among("q_b_proj", up, ROUNDED_BY_TOKEN, "W8A8_DYNAMIC where q_a_proj is")
    elif shapes.main_c8:
        yield among("q_b_proj", up, ROUNDED_BY_TOKEN, "W8A8_DYNAMIC for an 8-bit cache")
    else:
        yield among("q_b_proj", up, either, "FLOAT or W8A8_DYNAMIC")
    if up in ROUNDED_BY_TOKEN and indexer is not None:
        # The low-rank query then comes back only in int8.
        yield among("wq_b", indexer, ROUNDED_BY_TOKEN, "W8A8_DYNAMIC where q_b_proj is")
