"""The whole prolog as the vendor's `npu_mla_prolog_v3`."""

from functools import cache

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, QUANT_TILE, ROPE_WIDTH
from vllm_ascend_sfa.ops.cache_write.vendor import slots_inside
from vllm_ascend_sfa.ops.linear.operands import Int8Rows
from vllm_ascend_sfa.ops.linear.vendor import quantise_tokens
from vllm_ascend_sfa.ops.mla_prolog.operands import Destination, Projection, PrologWeights, Query
from vllm_ascend_sfa.ops.norm_rope.operands import Normed
from vllm_ascend_sfa.ops.nz import as_nz
from vllm_ascend_sfa.ops.prolog.arguments import Rope
from vllm_ascend_sfa.ops.quantise import is_c8

_SMALLEST_BLOCK = 16
_SCALE_PER_TILE = 3
_INSIDE_ROW = 1


def in_nz(projection: Projection) -> Projection:
    parts = [part._replace(values=as_nz(part.values)) for part in projection.parts]
    return projection._replace(parts=parts)


def mla_prolog(
    x: Normed,
    down: Projection,
    up: Projection,
    weights: PrologWeights,
    rope: Rope,
    destination: Destination | None,
    packed: bool,
) -> Query:
    (query_down, row_down), (query_up,) = down.parts, up.parts
    rows, row_scales = _input(x, down.rounds)
    slots, planes, _ = destination or _nowhere(rope.cos)
    index = slots_inside(slots, planes[0].shape[0] * planes[0].shape[1], torch.int64)
    if is_c8(planes):
        no_plane, no_clipping = _constants(rows.device)
        caches = planes[0].unsqueeze(2), no_plane
        row_format = {
            "kv_cache_quant_mode": _SCALE_PER_TILE,
            "ckvkr_repo_mode": _INSIDE_ROW,
            "quant_scale_repo_mode": _INSIDE_ROW,
            "tile_size": QUANT_TILE,
            "k_nope_clip_alpha": no_clipping,
        }
    else:
        caches, row_format = (planes[0].unsqueeze(2), planes[1].unsqueeze(2)), {}

    latent, query_rope, _, low_rank, low_rank_scales = torch.ops.npu.npu_mla_prolog_v3(
        rows,
        query_down.values,
        query_up.values,
        weights.key_up,
        row_down.values,
        weights.query_norm,
        weights.latent_norm,
        rope.sin,
        rope.cos,
        *caches,
        cache_index=index,
        dequant_scale_x=row_scales,
        dequant_scale_w_dq=_as_row(query_down.scales),
        dequant_scale_w_uq_qr=_as_row(query_up.scales),
        dequant_scale_w_dkv_kr=_as_row(row_down.scales),
        rmsnorm_epsilon_cq=weights.epsilon,
        rmsnorm_epsilon_ckv=weights.epsilon,
        query_norm_flag=True,
        weight_quant_mode=down.rounds + up.rounds,  # no int8 weights, only `up`'s, or all
        **row_format,
    )
    if packed:
        latent, query_rope = torch.cat([latent, query_rope], -1).split(LATENT_WIDTH, -1)
    if up.rounds:
        return Query(latent, query_rope, Normed(None, Int8Rows(low_rank, low_rank_scales.view(-1))))
    return Query(latent, query_rope, Normed(low_rank))


def _input(x: Normed, rounded: bool) -> tuple[Tensor, Tensor | None]:
    assert x.floats is not None
    if not rounded:
        return x.floats.contiguous(), None
    values, scales = x.rounded or quantise_tokens(x.floats)
    assert scales is not None
    return values, scales.unsqueeze(1)


def _as_row(scales: Tensor | None) -> Tensor | None:
    return None if scales is None else scales.unsqueeze(0)


def _nowhere(by_token: Tensor) -> Destination:
    """The operator always stores its rows, so this sends them all to a block that nobody reads."""
    widths = LATENT_WIDTH, ROPE_WIDTH
    planes = tuple(by_token.new_empty(1, _SMALLEST_BLOCK, width) for width in widths)
    return Destination(by_token.new_zeros(len(by_token), dtype=torch.int64), planes)


@cache
def _constants(device: torch.device) -> tuple[Tensor, Tensor]:
    """The probe makes them, before any capture."""
    no_plane = torch.empty(0, dtype=torch.bfloat16, device=device)
    return no_plane, torch.ones(1, dtype=torch.float32, device=device)
