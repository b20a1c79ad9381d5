"""The vendor's sparse attention: over a paged cache, or over flat rows for the log-sum-exp."""

from typing import Any

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.batch import PagedBatch
from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, QUANT_TILE, ROPE_WIDTH, Planes, take_rows
from vllm_ascend_sfa.ops.attention.query import packed_query
from vllm_ascend_sfa.ops.quantise import unpack_main_rows
from vllm_ascend_sfa.ops.workspace import tile_elements

UNMASKED, CAUSAL = 0, 3
ABSORBED_MLA = 2
_SCALE_PER_TILE = 2
_SCALES_INSIDE_ROW = 1


def sparse_attention(
    latent: Tensor, rope: Tensor, cache: Planes, positions: Tensor, batch: PagedBatch, scale: float
) -> Tensor:
    if not latent.numel():
        return torch.empty_like(latent)
    key, key_rope = (plane.unsqueeze(2) for plane in cache)
    out, _, _ = torch.ops.npu.npu_sparse_flash_attention(
        latent.contiguous(),
        key,
        key,
        positions.contiguous().unsqueeze(1),
        scale,
        query_rope=rope.contiguous(),
        key_rope=key_rope,
        **_paged_arguments(batch),
    )
    return out


def sparse_attention_c8(
    latent: Tensor, rope: Tensor, cache: Planes, positions: Tensor, batch: PagedBatch, scale: float
) -> Tensor:
    if not latent.numel():
        return torch.empty_like(latent)
    rows = cache[0].unsqueeze(2)
    return torch.ops.npu.npu_kv_quant_sparse_flash_attention(
        packed_query(latent, rope),
        rows,
        rows,
        positions.contiguous().unsqueeze(1),
        scale,
        key_quant_mode=_SCALE_PER_TILE,
        value_quant_mode=_SCALE_PER_TILE,
        quant_scale_repo_mode=_SCALES_INSIDE_ROW,
        tile_size=QUANT_TILE,
        rope_head_dim=ROPE_WIDTH,
        **_paged_arguments(batch),
    )


def partial_attention(
    latent: Tensor, rope: Tensor, cache: Planes, slots: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The vendor gives no log-sum-exp for a paged cache, so the cache poses as one long request."""
    if not latent.numel():
        return _new_partials(latent)
    key, key_rope = (plane.flatten(0, 1) for plane in cache)
    out, lse = _attend_to_rows(latent, rope, key, key_rope, slots, scale)
    return _clear_empty_rows(out.float(), lse, slots)


def partial_attention_c8(
    latent: Tensor, rope: Tensor, cache: Planes, slots: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The 8-bit operator gives no log-sum-exp, so the picked rows are expanded, tile by tile."""
    out, lse = _new_partials(latent)
    tokens, top_k = slots.shape
    step = max(tile_elements(latent.device) // (top_k * (LATENT_WIDTH + ROPE_WIDTH)), 1)
    for start in range(0, tokens, step):
        tile = slice(start, start + step)
        picks = slots[tile]
        packed = take_rows(cache[0].flatten(0, 1), picks.clamp(min=0).flatten())
        key, key_rope = (part.to(latent.dtype) for part in unpack_main_rows(packed, latent.dtype))
        rows = torch.arange(picks.numel(), dtype=picks.dtype, device=picks.device)
        rows = rows.view_as(picks).masked_fill_(picks < 0, -1)
        out[tile], lse[tile] = _attend_to_rows(latent[tile], rope[tile], key, key_rope, rows, scale)
    return _clear_empty_rows(out, lse, slots)


def _paged_arguments(batch: PagedBatch) -> dict[str, Any]:
    return {
        "block_table": batch.block_table,
        "actual_seq_lengths_query": batch.query_ends.contiguous(),
        "actual_seq_lengths_kv": batch.key_lens.contiguous(),
        "sparse_block_size": 1,
        "layout_query": "TND",
        "layout_kv": "PA_BSND",
        "sparse_mode": CAUSAL,
        "attention_mode": ABSORBED_MLA,
    }


def _attend_to_rows(
    latent: Tensor, rope: Tensor, key: Tensor, key_rope: Tensor, rows: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Attend to `rows` [T, K] of key [n, 512] and key_rope [n, 64]."""
    key = key.unsqueeze(1)
    out, largest, total = torch.ops.npu.npu_sparse_flash_attention(
        latent.contiguous(),
        key,
        key,
        rows.contiguous().unsqueeze(1),
        scale,
        actual_seq_lengths_query=rows.new_full((1,), latent.shape[0]),
        actual_seq_lengths_kv=rows.new_full((1,), key.shape[0]),
        query_rope=rope.contiguous(),
        key_rope=key_rope.unsqueeze(1),
        sparse_block_size=1,
        layout_query="TND",
        layout_kv="TND",
        sparse_mode=UNMASKED,
        attention_mode=ABSORBED_MLA,
        return_softmax_lse=True,
    )
    return out, total.log_().add_(largest).squeeze(0)


def _new_partials(latent: Tensor) -> tuple[Tensor, Tensor]:
    out = latent.new_empty(latent.shape, dtype=torch.float32)
    return out, out.new_empty(latent.shape[:2])


def _clear_empty_rows(out: Tensor, lse: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The vendor's log-sum-exp of an empty row is finite, so only the slots can tell."""
    empty = slots[:, :1] < 0
    return out.masked_fill_(empty.unsqueeze(-1), 0.0), lse.masked_fill_(empty, -torch.inf)
