"""What a probe runs on, and what counts as the same result.

Cases have the model's own widths and the awkward parts of a real step: strided views, skipped
slots, padding, and rows with few picks or none.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from vllm_ascend_sfa.cache.batch import PagedBatch
from vllm_ascend_sfa.cache.formats import FP8
from vllm_ascend_sfa.ops.peers import ALONE, Peers
from vllm_ascend_sfa.ops.shapes import OperatorShapes

# Tolerances are fractions of the largest expected value, which for [T, N, W] is each token's.
EXACT = 0.0
FP32_ERROR = 1e-4
HALF_ERROR = 2**-6  # two bf16 steps
LARGEST_STEP = {torch.int8: 1.5 / 127, FP8: 33 / 448}  # a device may round a tie the other way

# A decode, a chunk of a prefill, a short request, a request without keys, and a token of none.
QUERY_LENS = (1, 3, 2, 1)
TOKENS = sum(QUERY_LENS) + 1


@dataclass(frozen=True)
class ProbeCase:
    arguments: tuple[Any, ...]
    """A graph is captured with the first tensor negated, so that must be harmless."""
    tolerances: tuple[float, ...]
    read: Callable[[Any], Sequence[Tensor]] = tree_leaves
    """What to compare, given what the operator returned."""
    weights: tuple[int, ...] = ()
    """The places of the arguments that a candidate takes through its `prepare`."""
    reset: Callable[[], None] = lambda: None
    """Restores the state that a call advances."""

    def prepared(self, prepare: Callable[[Any], Any]) -> Self:
        arguments = enumerate(self.arguments)
        ready = tuple(prepare(each) if at in self.weights else each for at, each in arguments)
        return replace(self, arguments=ready)

    def results(self, returned: Any) -> list[Tensor]:
        return [tensor.to("cpu", copy=True) for tensor in self.read(returned)]

    def disagreement(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
        for index, compared in enumerate(zip(actual, expected, self.tolerances, strict=True)):
            if problem := _difference(*compared):
                return f"result {index} {problem}"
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


class Inputs:
    """Draws on the host, from its own generator, whatever torch's default device and dtype are."""

    def __init__(self, shapes: OperatorShapes, device: torch.device, peers: Peers = ALONE) -> None:
        self.shapes, self.device, self.peers = shapes, device, peers
        self.generator = torch.Generator("cpu").manual_seed(0)
        self.key_lens = (2 * shapes.top_k + 5, shapes.top_k + 2, 3, 0)
        # Block 0 is vLLM's null block.
        self.blocks = 1 + sum(-(-length // shapes.block_size) for length in self.key_lens)

    @property
    def c8(self) -> torch.dtype:
        assert self.shapes.c8 is not None
        return self.shapes.c8

    def host_normal(self, *shape: int) -> Tensor:
        drawn = torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")
        return drawn.to(self.shapes.dtype)

    def normal(self, *shape: int) -> Tensor:
        return self.host_normal(*shape).to(self.device)

    def strided(self, *shape: int) -> Tensor:
        """A slice of wider rows, as a fused projection gives."""
        return self.normal(*shape[:-1], shape[-1] + 64)[..., 64:]

    def placed(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.to(self.device) for tensor in tensors)

    def host_batch(self) -> PagedBatch:
        """Requests take their blocks from the end of the cache, so no position is its own slot."""
        free = iter(range(self.blocks - 1, 0, -1))
        starts = range(0, max(self.key_lens), self.shapes.block_size)
        table = [[next(free) if at < length else 0 for at in starts] for length in self.key_lens]
        ends = host_ints(QUERY_LENS).cumsum(0, dtype=torch.int32)
        return PagedBatch(ends, host_ints(self.key_lens), host_ints(table))

    def host_picks(self) -> tuple[Tensor, Tensor]:
        """The request [T, 1] of each token, and its visible positions [T, K] in random order."""
        top_k = self.shapes.top_k
        # Under a window, a row can end before both the top-k and the visible keys do.
        most = -(-top_k // 2) if self.shapes.windowed else top_k
        requests, picks = host_ints([[-1]] * TOKENS), host_ints([[-1] * top_k] * TOKENS)
        tokens = iter(range(TOKENS))
        for request, (queries, keys) in enumerate(zip(QUERY_LENS, self.key_lens, strict=True)):
            for visible in range(keys - queries + 1, keys + 1):
                token = next(tokens)
                chosen = torch.randperm(visible, generator=self.generator, device="cpu")[:most]
                requests[token], picks[token, : len(chosen)] = request, chosen
        return requests, picks

    def write_slots(self) -> Tensor:
        return self.placed(host_ints([31, 32, 33, -1, 63, 17, -1, 18]))[0]

    def c8_rows(self, width: int) -> Tensor:
        return torch.ones(64, width, dtype=torch.int8, device=self.device).view(self.c8)


def host_ints(values: Sequence[Any]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")
