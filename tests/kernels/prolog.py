"""Calls of the kernels around the attention, and the portable compositions under their signatures.

A call's tensors are slices of wider rows, as projections give them, and its outputs start as noise.
"""

import torch
from torch import Tensor

from tests.kernels.kit import noise
from vllm_ascend_sfa.ops.cache_write.kernels import BOTH_PARITIES
from vllm_ascend_sfa.ops.catalogue import portable_operators
from vllm_ascend_sfa.ops.norm_rope import RMS_NORM_QUANTISED
from vllm_ascend_sfa.ops.norm_rope import portable as norm_rope
from vllm_ascend_sfa.ops.prolog import composed
from vllm_ascend_sfa.ops.prolog.arguments import LayerNorm, Rope

EPSILON = 1e-3  # large enough to show in the rows of least spread
OPS = portable_operators()


def normal(*shape: int, dtype: torch.dtype, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def sliced(*shape: int, dtype: torch.dtype, seed: int = 0) -> Tensor:
    """Tokens differ in spread by up to a hundred times, and their mean is not 0."""
    wider = normal(*shape[:-1], shape[-1] + 11, dtype=torch.float32, seed=seed) + 0.3
    wider *= 10 ** (torch.arange(shape[0]) % 3 - 1.5).view(-1, *[1] * (len(shape) - 1))
    return wider.to(dtype)[..., 5:-6]


def tables(tokens: int, dtype: torch.dtype) -> Rope:
    angles = 3 * normal(tokens, 32, dtype=torch.float32, seed=1).repeat(1, 2)
    return Rope(angles.cos().to(dtype), angles.sin().to(dtype))


def latent_call(
    slots: Tensor, capacity: int, dtype=torch.bfloat16, int8=True, parity=BOTH_PARITIES
) -> list:
    latent, key = sliced(len(slots), 576, dtype=dtype).split([512, 64], -1)
    planes = [normal(capacity, width, dtype=dtype, seed=3) for width in (512, 64)]
    packed = noise(capacity, 656, dtype=torch.int8) & 0x3F  # which leaves no NaN
    targets = [packed, None, None] if int8 else [None, *planes]
    weight = normal(512, dtype=dtype, seed=2)
    return [latent, key, weight, *tables(len(slots), dtype), slots, *targets, EPSILON, parity]


def store_latent(latent, key, weight, cos, sin, slots, *rest):
    *targets, epsilon, parity = rest
    if parity != BOTH_PARITIES:
        slots = slots.where(slots % 2 == parity, -1)
    cache = tuple(plane.unsqueeze(0) for plane in targets if plane is not None)
    rows = torch.cat([latent, key], -1)
    composed.store_latent(OPS, rows, weight, epsilon, Rope(cos, sin), slots, cache)


def key_call(slots: Tensor, capacity: int, dtype=torch.bfloat16, int8=True, interleaved=False):
    key, norm = sliced(len(slots), 128, dtype=dtype), normal(2, 128, dtype=torch.float32, seed=2)
    cache = [normal(capacity, 128, dtype=dtype, seed=3), None]
    if int8:
        cache = [noise(capacity, 128, dtype=torch.int8), normal(capacity, dtype=torch.half, seed=3)]
    return [key, *norm, *tables(len(slots), dtype), slots, *cache, EPSILON, interleaved]


def store_indexer_key(key, weight, bias, cos, sin, slots, keys, scales, epsilon, interleaved):
    cache = (keys[None],) if scales is None else (keys[None], scales.view(1, -1, 1))
    norm = LayerNorm(weight, bias, epsilon)
    composed.store_indexer_key(OPS, key, norm, Rope(cos, sin), interleaved, slots, cache)


def indexer_query_call(
    tokens: int, heads: int, dtype=torch.bfloat16, int8=True, interleaved=False, weights=None
) -> list:
    query = sliced(tokens, heads, 128, dtype=dtype).contiguous()
    weights = sliced(tokens, heads, dtype=weights or dtype, seed=2)
    outputs = [query, None, noise(tokens, heads, dtype=dtype) if weights.dtype == dtype else None]
    if int8:
        halves = (noise(tokens, heads, dtype=torch.half) for _ in range(2))
        outputs = [noise(tokens, heads, 128, dtype=torch.int8), *halves]
    return [query, weights, *tables(tokens, dtype), *outputs, interleaved]


def prepare_indexer_query(query, weights, cos, sin, values, scales, dense_weights, interleaved):
    c8 = None if scales is None else torch.int8
    rope = Rope(cos, sin)
    results = composed.prepare_indexer_query(OPS, query.clone(), weights, rope, interleaved, c8)
    _fill((dense_weights, values, scales), results)


def query_call(tokens: int, heads: int, dtype=torch.bfloat16, packed=True) -> list:
    # Heads first, as a batched product leaves them.
    latent = noise(heads, tokens, 512, dtype=dtype).transpose(0, 1) if packed else None
    query = noise(tokens, heads, 512 * packed + 64, dtype=dtype, seed=1)
    return [sliced(tokens, heads, 64, dtype=dtype), latent, *tables(tokens, dtype), query]


def rotate_query(rope, latent, cos, sin, query):
    _fill([query[..., -64:]], [norm_rope.rope(rope, cos, sin, True)])
    if latent is not None:
        query[..., :512] = latent


def norm_call(tokens: int, width: int, dtype=torch.bfloat16, static=False, residual=False) -> list:
    """The static step saturates the largest results."""
    calibration = [torch.tensor([0.02]), torch.tensor([-7], dtype=torch.int32)]
    return [
        sliced(tokens, width, dtype=dtype),
        sliced(tokens, width, dtype=dtype, seed=4) if residual else None,
        normal(width, dtype=dtype, seed=2),
        *(calibration if static else [None, None]),
        noise(tokens, width, dtype=dtype) if residual else None,
        noise(tokens, width, dtype=dtype),
        noise(tokens, width, dtype=torch.int8),
        None if static else noise(tokens, dtype=torch.float32),
        EPSILON,
    ]


def rms_norm_quantised(x, residual, weight, step, zero_point, *rest):
    *outputs, epsilon = rest
    static = None if step is None else (step, zero_point)
    (normed, rows), total = OPS[RMS_NORM_QUANTISED](x, residual, weight, epsilon, static)
    _fill(outputs, (total, normed, *rows))


def _fill(outputs, results) -> None:
    for output, result in zip(outputs, results, strict=True):
        if output is not None:
            output.copy_(result)
