"""Batched torch implementations: the CPU's path, and an NPU's fallback."""

from collections.abc import Callable
from typing import Any

from vllm_ascend_sfa.ops.portable import attention, cache_write, indexer, moe, norm_rope, quantised

PORTABLE: dict[str, Callable[..., Any]] = {
    "rms_norm": norm_rope.rms_norm,
    "add_rms_norm": norm_rope.add_rms_norm,
    "rope": norm_rope.rope,
    "write_rows": cache_write.write_rows,
    "write_main_c8": cache_write.write_main_c8,
    "write_indexer_c8": cache_write.write_indexer_c8,
    "select_topk": indexer.select_topk,
    "select_topk_c8": indexer.select_topk,
    "sparse_attention": attention.sparse_attention,
    "sparse_attention_c8": attention.sparse_attention,
    "partial_attention": attention.partial_attention,
    "partial_attention_c8": attention.partial_attention,
    "route_experts": moe.route_experts,
    "run_experts": moe.run_experts,
    "linear_w8a8": quantised.linear_w8a8,
    "linear_w8a8_static": quantised.linear_w8a8_static,
    "run_experts_w8a8": quantised.run_experts_w8a8,
    "run_experts_w4a8": quantised.run_experts_w4a8,
}
