"""Adapters from the contract to torch_npu's operators and this package's AscendC kernels."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm_ascend_sfa.cache.formats import FP8
from vllm_ascend_sfa.ops.ascend import (
    attention,
    cache_write,
    indexer,
    kernels,
    moe,
    norm_rope,
    quantised,
)
from vllm_ascend_sfa.ops.contract import Implementation
from vllm_ascend_sfa.ops.shapes import OperatorShapes

STOCK: dict[str, Callable[..., Any]] = {
    "rms_norm": norm_rope.rms_norm,
    "add_rms_norm": norm_rope.add_rms_norm,
    "rope": norm_rope.rope,
    "write_rows": cache_write.write_rows,
    "write_main_c8": cache_write.write_main_c8,
    "write_indexer_c8": cache_write.write_indexer_c8,
    "select_topk": indexer.select_topk,
    "select_topk_c8": indexer.select_topk_c8,
    "sparse_attention": attention.sparse_attention,
    "sparse_attention_c8": attention.sparse_attention_c8,
    "partial_attention": attention.partial_attention,
    "partial_attention_c8": attention.partial_attention_c8,
    "route_experts": moe.route_experts,
    "run_experts": moe.run_experts,
    "linear_w8a8": quantised.linear_w8a8,
    "linear_w8a8_static": quantised.linear_w8a8_static,
    "run_experts_w8a8": quantised.run_experts_w8a8,
    "run_experts_w4a8": quantised.run_experts_w4a8,
}

KERNELS: dict[str, Callable[..., Any]] = {
    "write_main_c8": kernels.write_main_c8,
    "write_indexer_c8": kernels.write_indexer_c8,
}


def ascend_implementation(name: str, shapes: OperatorShapes, chip: str) -> Implementation:
    """Our kernel where there is one, and otherwise stock operators."""
    importlib.import_module("torch_npu")  # defines torch.ops.npu
    if name == "select_topk" and chip == "950":
        return Implementation("ascend", partial(STOCK[name], takes_fp32_weights=False))
    if name not in KERNELS:
        return Implementation("ascend", STOCK[name])
    is_fp8 = shapes.c8_dtype(name) == FP8
    if problem := "the AscendC kernels write only int8" if is_fp8 else kernels.load_kernels():
        return Implementation("ascend", STOCK[name], f"stock operators serve it, since {problem}")
    return Implementation("ascend", KERNELS[name])
