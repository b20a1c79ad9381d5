"""Small seeded inputs for each operator, and what counts as the same result.

They have the model's own widths and the awkward parts of a real step: strided views, skipped slots,
padding, and rows with few picks or none.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from vllm_ascend_sfa.cache.batch import PagedBatch, QueryRun, paged_slots
from vllm_ascend_sfa.cache.formats import (
    C8_ROW_BYTES,
    C8_SCALE_OFFSET,
    FP8,
    INDEXER_SCALE_DTYPES,
    INDEXER_WIDTH,
    LATENT_WIDTH,
    ROPE_WIDTH,
    Planes,
)
from vllm_ascend_sfa.ops.quantise import (
    pack_main_rows,
    quantise,
    quantise_indexer_rows,
    unpack_main_rows,
)
from vllm_ascend_sfa.ops.shapes import OperatorShapes
from vllm_ascend_sfa.ops.weights import Int8Experts, expert_scale_dtype, int4_experts

# Tolerances are fractions of the largest expected value, which for [T, N, W] is each token's.
_EXACT = 0.0
_FP32_ERROR = 1e-4
_LSE_ERROR = 2e-3
_HALF_ERROR = 2**-6  # two bf16 steps
_REQUANTISED_ERROR = 2**-5  # a bf16 step in the first product can move an int8 step in the second
_LARGEST_STEP = {torch.int8: 1.5 / 127, FP8: 33 / 448}  # a device may round a tie the other way

# A decode, a chunk of a prefill, a short request, a request without keys, and a token of none.
_QUERY_LENS = (1, 3, 2, 1)
_TOKENS = sum(_QUERY_LENS) + 1
_PROBED_EXPERTS = 4


@dataclass(frozen=True)
class ProbeCase:
    arguments: tuple[Any, ...]
    tolerances: tuple[float, ...]
    read: Callable[[Any], Sequence[Tensor]] = tree_leaves
    """What to compare, given what the operator returned."""

    def results(self, returned: Any) -> list[Tensor]:
        return [tensor.to("cpu", copy=True) for tensor in self.read(returned)]

    def disagreement(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
        for index, compared in enumerate(zip(actual, expected, self.tolerances, strict=True)):
            if problem := _difference(*compared):
                return f"result {index} {problem}"
        return None


class _SelectionCase(ProbeCase):
    def disagreement(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
        """Order is free, and rounding may swap keys that score alike at the edge of the top-k."""
        rows = zip(actual[0].tolist(), expected[0].tolist(), strict=True)
        for token, (picks, wanted) in enumerate(rows):
            if [pick < 0 for pick in picks] != [pick < 0 for pick in wanted]:
                return f"token {token} has the wrong number of picks, or a gap among them"
            swaps = 0 if wanted[-1] < 0 else 1 + len(wanted) // 50
            if (missing := len(set(wanted) - set(picks))) > swaps:
                return f"token {token} lacks {missing} of the portable operator's picks"
        return None


def _difference(actual: Tensor, expected: Tensor, tolerance: float) -> str | None:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        wanted = f"{list(expected.shape)} {expected.dtype}"
        return f"is {list(actual.shape)} {actual.dtype}, not {wanted}"
    actual, expected = actual.float(), expected.float()
    error = (actual - expected).abs().masked_fill_(actual == expected, 0.0)
    # Attention over many keys gives small values, which a short request's would otherwise hide.
    axes = (1, 2) if expected.dim() == 3 else tuple(range(expected.dim()))
    allowed = tolerance * expected.nan_to_num(neginf=0.0).abs().amax(axes, keepdim=True)
    excessive = error[~(error <= allowed)]
    return f"is off by {excessive.max().item():.3g}" if excessive.numel() else None


def probe_cases(name: str, shapes: OperatorShapes, device: torch.device) -> list[ProbeCase]:
    """One case for each vendor operator behind `name`. Equal at every call, in new memory."""
    cases = _Cases(shapes, device, shapes.c8_dtype(name))
    if name == "rope":
        return [cases.rope(interleaved=False), cases.rope(interleaved=True)]
    return [getattr(cases, name.removesuffix("_c8"))()]


class _Cases:
    """Draws on the host, from its own generator, whatever torch's default device and dtype are."""

    def __init__(self, shapes: OperatorShapes, device: torch.device, c8: Any) -> None:
        self._shapes, self._device, self._c8 = shapes, device, c8
        self._generator = torch.Generator("cpu").manual_seed(0)
        self._key_lens = (2 * shapes.top_k + 5, shapes.top_k + 2, 3, 0)
        # Block 0 is vLLM's null block.
        self._blocks = 1 + sum(-(-length // shapes.block_size) for length in self._key_lens)

    def rms_norm(self) -> ProbeCase:
        x = self._strided(_TOKENS, LATENT_WIDTH)
        return ProbeCase((x, self._normal(LATENT_WIDTH), 1e-6), (_HALF_ERROR,))

    def add_rms_norm(self) -> ProbeCase:
        x, residual = self._normal(2, _TOKENS, self._shapes.hidden_size)
        return ProbeCase((x, residual, self._normal(x.shape[1]), 1e-6), (_HALF_ERROR,) * 2)

    def rope(self, interleaved: bool) -> ProbeCase:
        x = self._strided(_TOKENS, self._shapes.indexer_heads, ROPE_WIDTH)
        angles = self._normal(_TOKENS, ROPE_WIDTH // 2).repeat(1, 2)
        return ProbeCase((x, angles.cos(), angles.sin(), interleaved), (_HALF_ERROR,))

    def write_rows(self) -> ProbeCase:
        rows = self._strided(_TOKENS, LATENT_WIDTH), self._strided(_TOKENS, ROPE_WIDTH)
        planes = [self._normal(64, row.shape[1]) for row in rows]
        return ProbeCase((rows, self._write_slots(), planes), (_EXACT,) * 2, lambda _: planes)

    def write_main(self) -> ProbeCase:
        rows = self._strided(_TOKENS, LATENT_WIDTH), self._strided(_TOKENS, ROPE_WIDTH)
        cache = self._c8_rows(C8_ROW_BYTES)

        def read(_: None) -> Sequence[Tensor]:
            stored = cache.cpu()
            scales = stored[:, C8_SCALE_OFFSET:].contiguous().view(torch.float32)
            return stored[:, :LATENT_WIDTH], unpack_main_rows(stored, rows[1].dtype)[1], scales

        tolerances = _LARGEST_STEP[self._c8], _EXACT, _FP32_ERROR
        return ProbeCase((*rows, self._write_slots(), cache), tolerances, read)

    def write_indexer(self) -> ProbeCase:
        keys = self._c8_rows(INDEXER_WIDTH)
        scales = torch.full((64,), 0.01, dtype=INDEXER_SCALE_DTYPES[self._c8], device=self._device)
        arguments = self._strided(_TOKENS, INDEXER_WIDTH), self._write_slots(), keys, scales
        return ProbeCase(arguments, (_LARGEST_STEP[self._c8], 2**-10), lambda _: (keys, scales))

    def select_topk(self) -> ProbeCase:
        shapes = self._shapes
        keys = self._host_normal(self._blocks, shapes.block_size, INDEXER_WIDTH)
        cache = self._placed(*(quantise_indexer_rows(keys, self._c8) if self._c8 else (keys,)))
        query = self._normal(_TOKENS, shapes.indexer_heads, INDEXER_WIDTH)
        weights = self._strided(_TOKENS, shapes.indexer_heads)
        batch = PagedBatch(*self._placed(*self._host_batch()))
        out = torch.zeros(_TOKENS, shapes.top_k, dtype=torch.int32, device=self._device)
        runs = [QueryRun(1, length) for length in _QUERY_LENS]
        arguments = query, weights, cache, batch, out, runs, self._key_lens
        return _SelectionCase(arguments, (), lambda _: (out,))

    def sparse_attention(self) -> ProbeCase:
        positions, *batch = self._placed(self._host_picks()[1], *self._host_batch())
        arguments = self._attention_inputs(self._shapes.heads)
        return ProbeCase((*arguments, positions, PagedBatch(*batch), 0.07), (_HALF_ERROR,))

    def partial_attention(self) -> ProbeCase:
        shapes = self._shapes
        slots = paged_slots(self._host_batch().block_table, shapes.block_size, *self._host_picks())
        arguments = self._attention_inputs(shapes.dcp_heads or shapes.heads)
        return ProbeCase((*arguments, *self._placed(slots), 0.07), (_HALF_ERROR, _LSE_ERROR))

    def route_experts(self) -> ProbeCase:
        logits = self._normal(_TOKENS, self._shapes.num_experts).float()
        bias = self._normal(self._shapes.num_experts).float() / 4

        def weight_of_each_expert(returned: tuple[Tensor, Tensor]) -> Sequence[Tensor]:
            weights, experts = (tensor.cpu() for tensor in returned)
            return (weights.new_zeros(logits.shape).scatter_(1, experts.long(), weights),)

        arguments = logits, bias, self._shapes.routing
        return ProbeCase(arguments, (_FP32_ERROR,), weight_of_each_expert)

    def run_experts(self) -> ProbeCase:
        shapes = self._shapes
        hidden, width, top_k = shapes.hidden_size, shapes.expert_width, shapes.routing.top_k
        count = min(shapes.local_experts, _PROBED_EXPERTS)
        ids = self._host_normal(_TOKENS, 2 * max(count, top_k)).argsort()[:, :top_k].int()
        (experts,) = self._placed(ids.masked_fill(ids >= count, -1))
        weights = self._normal(_TOKENS, top_k).float().softmax(1)
        gate_up = self._normal(count, 2 * width, hidden) * hidden**-0.5
        down = self._normal(count, hidden, width) * width**-0.5
        arguments = self._normal(_TOKENS, hidden), weights, experts, gate_up, down
        return ProbeCase(arguments, (_HALF_ERROR,))

    def linear_w8a8(self) -> ProbeCase:
        values, scales = quantise(self._host_normal(LATENT_WIDTH, self._shapes.hidden_size))
        x = self._strided(_TOKENS, self._shapes.hidden_size)
        return ProbeCase((x, *self._placed(values, scales.view(-1) / 64)), (_HALF_ERROR,))

    def linear_w8a8_static(self) -> ProbeCase:
        x, weight, scales = self.linear_w8a8().arguments
        bias = (self._host_normal(LATENT_WIDTH).float() * 20000).int()
        # The largest inputs saturate.
        step = torch.tensor([0.017], dtype=torch.float32, device="cpu")
        calibration = self._placed(bias, step, _host_ints([-21]))
        return ProbeCase((x, weight, scales / 64, *calibration), (_HALF_ERROR,))

    def run_experts_w8a8(self) -> ProbeCase:
        *inputs, gate_up, down = self.run_experts().arguments
        dtype = expert_scale_dtype(self._shapes.dtype)
        stacks = [
            Int8Experts(values, scales.squeeze(2).to(dtype))
            for values, scales in map(quantise, (gate_up, down))
        ]
        return ProbeCase((*inputs, *stacks), (_REQUANTISED_ERROR,))

    def run_experts_w4a8(self) -> ProbeCase:
        *inputs, gate_up, down = self.run_experts_w8a8().arguments
        stacks = []
        for values, scales in (gate_up, down):
            even, odd = (values.mT.float() * (7 / 127)).round_().unflatten(2, (-1, 2)).unbind(3)
            packed = (16 * odd + even % 16).to(torch.int8).contiguous()
            stacks.append(int4_experts(packed, scales.float() * (127 / 7)))
        return ProbeCase((*inputs, *stacks), (_REQUANTISED_ERROR,))

    def _attention_inputs(self, heads: int) -> tuple[Tensor, Tensor, Planes]:
        rows = self._blocks * self._shapes.block_size
        latent, rope = (self._host_normal(rows, width) for width in (LATENT_WIDTH, ROPE_WIDTH))
        planes = (pack_main_rows(latent, rope, self._c8),) if self._c8 else (latent, rope)
        return (
            self._strided(_TOKENS, heads, LATENT_WIDTH),
            self._strided(_TOKENS, heads, ROPE_WIDTH),
            self._placed(*(plane.unflatten(0, (self._blocks, -1)) for plane in planes)),
        )

    def _host_batch(self) -> PagedBatch:
        """Requests take their blocks from the end of the cache, so no position is its own slot."""
        free = iter(range(self._blocks - 1, 0, -1))
        starts = range(0, max(self._key_lens), self._shapes.block_size)
        table = [[next(free) if at < length else 0 for at in starts] for length in self._key_lens]
        ends = _host_ints(_QUERY_LENS).cumsum(0, dtype=torch.int32)
        return PagedBatch(ends, _host_ints(self._key_lens), _host_ints(table))

    def _host_picks(self) -> tuple[Tensor, Tensor]:
        """The request [T, 1] of each token, and its visible positions [T, K] in random order."""
        top_k = self._shapes.top_k
        # Under a window, a row can end before both the top-k and the visible keys do.
        most = -(-top_k // 2) if self._shapes.windowed else top_k
        requests, picks = _host_ints([[-1]] * _TOKENS), _host_ints([[-1] * top_k] * _TOKENS)
        tokens = iter(range(_TOKENS))
        for request, (queries, keys) in enumerate(zip(_QUERY_LENS, self._key_lens, strict=True)):
            for visible in range(keys - queries + 1, keys + 1):
                token = next(tokens)
                chosen = torch.randperm(visible, generator=self._generator, device="cpu")[:most]
                requests[token], picks[token, : len(chosen)] = request, chosen
        return requests, picks

    def _c8_rows(self, width: int) -> Tensor:
        return torch.ones(64, width, dtype=torch.int8, device=self._device).view(self._c8)

    def _write_slots(self) -> Tensor:
        return self._placed(_host_ints([31, 32, 33, -1, 63, 17, -1, 18]))[0]

    def _host_normal(self, *shape: int) -> Tensor:
        drawn = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return drawn.to(self._shapes.dtype)

    def _normal(self, *shape: int) -> Tensor:
        return self._host_normal(*shape).to(self._device)

    def _strided(self, *shape: int) -> Tensor:
        """A slice of wider rows, as a fused projection gives."""
        return self._normal(*shape[:-1], shape[-1] + 64)[..., 64:]

    def _placed(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.to(self._device) for tensor in tensors)


def _host_ints(values: Sequence[Any]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")
