"""Sparse latent attention: gather each token's picked rows, a tile of tokens at a time."""

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.batch import PagedBatch, paged_slots, request_of_tokens
from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH, Planes, half_dtype, take_rows
from vllm_ascend_sfa.ops.quantise import unpack_main_rows
from vllm_ascend_sfa.ops.workspace import tile_elements


def sparse_attention(
    latent: Tensor, rope: Tensor, cache: Planes, positions: Tensor, batch: PagedBatch, scale: float
) -> Tensor:
    requests = request_of_tokens(batch.query_ends, latent.shape[0]).unsqueeze(1)
    out = latent.new_empty(latent.shape)
    for tile in _token_tiles(latent, positions):
        slots = paged_slots(batch.block_table, cache[0].shape[1], requests[tile], positions[tile])
        out[tile] = _attend(latent[tile], rope[tile], cache, slots, scale)[0]
    return out


def partial_attention(
    latent: Tensor, rope: Tensor, cache: Planes, slots: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    out = latent.new_empty(latent.shape, dtype=torch.float32)
    lse = out.new_empty(latent.shape[:2])
    for tile in _token_tiles(latent, slots):
        out[tile], logits = _attend(latent[tile], rope[tile], cache, slots[tile], scale)
        lse[tile] = logits.logsumexp(-1)
    return out, lse


def _token_tiles(latent: Tensor, picks: Tensor) -> list[slice]:
    tokens, heads, _ = latent.shape
    top_k = picks.shape[1]
    per_token = (top_k + heads) * (LATENT_WIDTH + ROPE_WIDTH) + top_k * heads
    step = max(tile_elements(latent.device) // per_token, 1)
    return [slice(start, start + step) for start in range(0, tokens, step)]


def _attend(
    latent: Tensor, rope: Tensor, cache: Planes, slots: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The fp32 output and the masked, scaled logits."""
    unused = slots < 0
    # A row that nobody wrote may hold NaN, which a zero weight would not hide. So unused picks
    # read the token's first pick, and a token without any has its output cleared.
    rows = torch.where(unused, slots[:, :1].clamp(min=0), slots).view(-1)
    picked = [take_rows(plane.flatten(0, 1), rows) for plane in cache]
    if cache[0].dtype.itemsize == 1:
        picked = list(unpack_main_rows(picked[0], half_dtype(latent.dtype)))
    key_latent, key_rope = (part.float().unflatten(0, slots.shape) for part in picked)

    logits = torch.bmm(rope.float(), key_rope.transpose(1, 2))
    logits.baddbmm_(latent.float(), key_latent.transpose(1, 2), beta=scale, alpha=scale)
    logits.masked_fill_(unused.unsqueeze(1), -torch.inf)
    out = torch.bmm(logits.softmax(-1), key_latent)
    return out.masked_fill_(unused[:, :1, None], 0.0), logits
