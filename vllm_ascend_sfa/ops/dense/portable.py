"""Dense latent attention, a tile of one request's queries at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, Planes, half_dtype, take_rows
from vllm_ascend_sfa.ops.dense.runs import PAGE, DenseRun
from vllm_ascend_sfa.ops.quantise import is_c8, unpack_main_rows
from vllm_ascend_sfa.ops.workspace import tile_elements


def copy_blocks(cache: Planes, blocks: Tensor, dtype: torch.dtype) -> Planes:
    rows = tuple(take_rows(plane, blocks).flatten(0, 1) for plane in cache)
    if is_c8(cache):
        rows = unpack_main_rows(rows[0], half_dtype(dtype))
    return tuple(part.to(dtype).unflatten(0, (-1, PAGE)) for part in rows)


def dense_attention(
    latent: Tensor, rope: Tensor, keys: Planes, runs: Sequence[DenseRun], scale: float, out: Tensor
) -> None:
    for run in runs:
        start = run.start
        for end, length, pages in zip(run.query_ends, run.key_lens, run.page_table, strict=True):
            own = [plane.index_select(0, pages).flatten(0, 1)[:length].float() for plane in keys]
            stop = run.start + end
            per_query = latent.shape[1] * (length + LATENT_WIDTH)
            step = max(tile_elements(latent.device) // per_query, 1)
            for first in range(start, stop, step):
                tile = slice(first, min(first + step, stop))
                key, key_rope = (part[: length - (stop - tile.stop)] for part in own)
                out[tile] = _attend(latent[tile], rope[tile], key, key_rope, scale)
            start = stop


def _attend(latent: Tensor, rope: Tensor, key: Tensor, key_rope: Tensor, scale: float) -> Tensor:
    """The last query sees all the keys, and each earlier one a key fewer."""
    queries, heads, _ = latent.shape
    logits = rope.float().flatten(0, 1) @ key_rope.T
    logits.addmm_(latent.float().flatten(0, 1), key.T, beta=scale, alpha=scale)
    positions = torch.arange(len(key), dtype=torch.int32, device=key.device)
    is_hidden = positions > positions[-queries:, None, None]
    logits.view(queries, heads, -1).masked_fill_(is_hidden, -torch.inf)
    return (logits.softmax(-1) @ key).view(queries, heads, -1)
