"""What each operator takes and returns. Arguments are checked here, for every implementation.

T is tokens, N heads, K top-k. No operator reads device data on the host, so a graph can hold any.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.batch import PagedBatch, QueryRun
from vllm_ascend_sfa.cache.formats import (
    INDEXER_WIDTH,
    LATENT_WIDTH,
    ROPE_WIDTH,
    Planes,
    half_dtype,
)
from vllm_ascend_sfa.ops.weights import Int4Experts, Int8Experts, expert_scale_dtype


class Implementation(NamedTuple):
    source: str  # "portable" or "ascend"
    run: Callable[..., Any]
    reason: str = ""  # why this is not the device's first choice


@dataclass(frozen=True)
class Routing:
    """Choose `top_k` experts among the best `top_groups` of `num_groups` equal groups."""

    top_k: int
    num_groups: int
    top_groups: int
    renormalise: bool


def _expect(name: str, tensor: Tensor, *shape: int, dtype: torch.dtype | None = None) -> None:
    if tensor.shape != shape or (dtype is not None and tensor.dtype != dtype):
        raise ValueError(
            f"{name} must be {list(shape)} {dtype or tensor.dtype}, "
            f"not {list(tensor.shape)} {tensor.dtype}"
        )


def _expect_batch(batch: PagedBatch) -> None:
    requests, columns = batch.block_table.shape
    _expect("query_ends", batch.query_ends, requests, dtype=torch.int32)
    _expect("key_lens", batch.key_lens, requests, dtype=torch.int32)
    _expect("block_table", batch.block_table, requests, columns, dtype=torch.int32)
    if not batch.block_table.is_contiguous():
        raise ValueError("block_table must be contiguous: its width is taken as the row stride")


def _expect_query(latent: Tensor, rope: Tensor, picks: Tensor) -> None:
    tokens, heads, _ = latent.shape
    _expect("query latent", latent, tokens, heads, LATENT_WIDTH)
    _expect("query rope", rope, tokens, heads, ROPE_WIDTH, dtype=latent.dtype)
    _expect("picks", picks, tokens, picks.shape[1], dtype=torch.int32)


def _expect_int8_linear(x: Tensor, weight: Tensor, scales: Tensor) -> None:
    _, inputs = x.shape
    _expect("weight", weight, scales.shape[0], inputs, dtype=torch.int8)
    _expect("scales", scales, weight.shape[0], dtype=torch.float32)


def _is_c8(cache: Planes) -> bool:
    return cache[0].dtype.itemsize == 1


def _for_cache(name: str, cache: Planes) -> str:
    return f"{name}_c8" if _is_c8(cache) else name


class Operators:
    """The operators of one model, each bound to the implementation that serves it."""

    def __init__(self, implementations: Mapping[str, Implementation]) -> None:
        self.sources = {name: chosen.source for name, chosen in implementations.items()}
        self.reasons = {name: each.reason for name, each in implementations.items() if each.reason}
        self._run = {name: chosen.run for name, chosen in implementations.items()}

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """`x / sqrt(mean(x^2) + epsilon) * weight` over the last axis."""
        _expect("weight", weight, x.shape[-1], dtype=x.dtype)
        return self._run["rms_norm"](x, weight, epsilon)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        _expect("residual", residual, *x.shape, dtype=x.dtype)
        _expect("weight", weight, x.shape[-1], dtype=x.dtype)
        return self._run["add_rms_norm"](x, residual, weight, epsilon)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        """Rotate x [T, N, 64] by tables [T, 64] that hold the 32 angles twice.

        Pairs are neighbours if `interleaved`, else 32 apart. In the result they are always 32
        apart, which is the order that the caches store.
        """
        _expect("x", x, *x.shape[:2], ROPE_WIDTH)
        _expect("cos", cos, x.shape[0], ROPE_WIDTH, dtype=x.dtype)
        _expect("sin", sin, x.shape[0], ROPE_WIDTH, dtype=x.dtype)
        return self._run["rope"](x, cos, sin, interleaved)

    def write_main(self, latent: Tensor, rope: Tensor, slots: Tensor, cache: Planes) -> None:
        """Store latent [T, 512] and rope [T, 64] at distinct `slots` [T], in the cache's format.

        Slot -1 writes nothing. Slot 0 lies in vLLM's null block and is never a live token's.
        """
        _expect("latent", latent, slots.shape[0], LATENT_WIDTH)
        _expect("rope", rope, slots.shape[0], ROPE_WIDTH, dtype=latent.dtype)
        planes = [plane.flatten(0, 1) for plane in cache]
        if _is_c8(cache):
            self._run["write_main_c8"](latent, rope.to(half_dtype(rope.dtype)), slots, *planes)
        else:
            self._run["write_rows"]((latent, rope), slots, planes)

    def write_indexer(self, key: Tensor, slots: Tensor, cache: Planes) -> None:
        """Store key [T, 128] as `write_main` does. For 8 bits it is already Hadamard-rotated."""
        _expect("key", key, slots.shape[0], INDEXER_WIDTH)
        keys = cache[0].flatten(0, 1)
        if _is_c8(cache):
            self._run["write_indexer_c8"](key, slots, keys, cache[1].view(-1))
        else:
            self._run["write_rows"]((key,), slots, (keys,))

    def select_topk(
        self,
        query: Tensor,
        weights: Tensor,
        cache: Planes,
        batch: PagedBatch,
        out: Tensor,
        runs: Sequence[QueryRun],
        context_bounds: Sequence[int],
        window: int | None = None,
    ) -> None:
        """Fill out [T, K] with each query's best visible positions, in any order, then -1.

        Key j scores `sum over n of weights[t, n] * relu(query[t, n] . key[j])`. For an 8-bit
        cache the query [T, N, 128] is already Hadamard-rotated, and each head is quantised as a key
        is. The weights are then rounded to fp16 for int8, and to bf16 for fp8. Padding rows are
        all -1. With a `window`, only that many positions are visible, the query's own included.

        `runs` repeats the batch's query lengths on the host, and `context_bounds` gives for each
        run at least its longest key length.
        """
        tokens, heads, _ = query.shape
        _expect("query", query, tokens, heads, INDEXER_WIDTH)
        _expect("weights", weights, tokens, heads)
        _expect("out", out, tokens, out.shape[1], dtype=torch.int32)
        _expect_batch(batch)
        select = self._run[_for_cache("select_topk", cache)]
        # Only the portable operator has a window, and only it is chosen for a layer with one.
        options = {} if window is None else {"window": window}
        select(query, weights, cache, batch, out, runs, context_bounds, **options)

    def selection_reads_context_bounds(self, cache: Planes) -> bool:
        """The vendor's indexers find the lengths on the device, and ignore the host's bounds."""
        return self.sources[_for_cache("select_topk", cache)] == "portable"

    def sparse_attention(
        self,
        latent: Tensor,
        rope: Tensor,
        cache: Planes,
        positions: Tensor,
        batch: PagedBatch,
        scale: float,
    ) -> Tensor:
        """Attend with a query of latent [T, N, 512] and rope [T, N, 64] to `positions` [T, K].

        A row holds visible positions of its request, then -1. The cached latent is both key and
        value. Returns [T, N, 512] in the query's dtype, with zeros for padding rows.
        """
        _expect_query(latent, rope, positions)
        _expect_batch(batch)
        attend = self._run[_for_cache("sparse_attention", cache)]
        return attend(latent, rope, cache, positions, batch, scale)

    def partial_attention(
        self, latent: Tensor, rope: Tensor, cache: Planes, slots: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Attend as above to the cache rows `slots` [T, K], valid ones first, for a later merge.

        Returns the output [T, N, 512] and the log-sum-exp [T, N] of the scaled logits, both fp32.
        A row with no slot gives zeros and minus infinity.
        """
        _expect_query(latent, rope, slots)
        return self._run[_for_cache("partial_attention", cache)](latent, rope, cache, slots, scale)

    def route_experts(
        self, logits: Tensor, bias: Tensor, routing: Routing
    ) -> tuple[Tensor, Tensor]:
        """Turn logits [T, E] into fp32 weights and int32 expert ids, both [T, top_k].

        Experts are ranked by `sigmoid(logit) + bias`, and groups by the sum of their best two.
        The weights leave the bias out.
        """
        _expect("bias", bias, logits.shape[1], dtype=torch.float32)
        return self._run["route_experts"](logits, bias, routing)

    def run_experts(
        self, x: Tensor, weights: Tensor, experts: Tensor, gate_up: Tensor, down: Tensor
    ) -> Tensor:
        """The weighted sum of the SwiGLU `experts` [T, top_k] of each row of x [T, H].

        gate_up is [E, 2 * I, H] and down is [E, H, I]. Id -1 is another rank's expert and adds 0.
        """
        num_experts, hidden, inner = down.shape
        _expect("x", x, experts.shape[0], hidden, dtype=down.dtype)
        _expect("experts", experts, *weights.shape, dtype=torch.int32)
        _expect("gate_up", gate_up, num_experts, 2 * inner, hidden, dtype=down.dtype)
        return self._run["run_experts"](x, weights, experts, gate_up, down)

    def linear_w8a8(self, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        """x [T, K] times int8 weight [N, K] and its scales [N], in the dtype of x.

        Each row of x is first rounded to int8, in steps of its largest magnitude over 127.
        """
        _expect_int8_linear(x, weight, scales)
        return self._run["linear_w8a8"](x, weight, scales)

    def linear_w8a8_static(
        self,
        x: Tensor,
        weight: Tensor,
        scales: Tensor,
        bias: Tensor,
        step: Tensor,
        zero_point: Tensor,
    ) -> Tensor:
        """`(int8(x / step + zero_point) @ weight.T + bias) * scales`, where int8 saturates."""
        _expect_int8_linear(x, weight, scales)
        _expect("bias", bias, weight.shape[0], dtype=torch.int32)
        _expect("step", step, 1, dtype=torch.float32)
        _expect("zero_point", zero_point, 1, dtype=torch.int32)
        return self._run["linear_w8a8_static"](x, weight, scales, bias, step, zero_point)

    def run_experts_w8a8(
        self, x: Tensor, weights: Tensor, experts: Tensor, gate_up: Int8Experts, down: Int8Experts
    ) -> Tensor:
        """As `run_experts`, with each product as in `linear_w8a8`."""
        num_experts, hidden, inner = down.values.shape
        _expect("x", x, experts.shape[0], hidden)
        _expect("experts", experts, *weights.shape, dtype=torch.int32)
        for stack, outputs, inputs in ((gate_up, 2 * inner, hidden), (down, hidden, inner)):
            _expect("values", stack.values, num_experts, outputs, inputs, dtype=torch.int8)
            _expect("scales", stack.scales, num_experts, outputs, dtype=expert_scale_dtype(x.dtype))
        return self._run["run_experts_w8a8"](x, weights, experts, gate_up, down)

    def run_experts_w4a8(
        self, x: Tensor, weights: Tensor, experts: Tensor, gate_up: Int4Experts, down: Int4Experts
    ) -> Tensor:
        """As `run_experts_w8a8`, with packed 4-bit weights."""
        (num_experts, inner, _), hidden = down.values.shape, x.shape[1]
        _expect("x", x, experts.shape[0], hidden)
        _expect("experts", experts, *weights.shape, dtype=torch.int32)
        for stack, outputs, inputs in ((gate_up, 2 * inner, hidden), (down, hidden, inner)):
            _expect("values", stack.values, num_experts, inputs, outputs // 2, dtype=torch.int8)
            _expect("scales", stack.scales, num_experts, 1, outputs, dtype=torch.int64)
            _expect("corrections", stack.corrections, num_experts, outputs, dtype=torch.float32)
        return self._run["run_experts_w4a8"](x, weights, experts, gate_up, down)
