"""A DCP decode from three AscendC kernels and the vendor's attention."""

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH, Planes
from vllm_ascend_sfa.ops.attention.vendor import ABSORBED_MLA, UNMASKED
from vllm_ascend_sfa.ops.dcp.message import Shard, entry_width
from vllm_ascend_sfa.ops.quantise import is_c8

_VECTOR_CORES = 48
# Each core of a token reads all its picks again. With at most this many cores for the rows that
# all ranks own between them, that stays below a tenth of the rows' own bytes.
_CORES_FOR_ALL_PICKS = 32


def gathered_rows_bytes(tokens: int, top_k: int) -> int:
    """One rank may own every pick, so each token has room for all. Only the owned are touched."""
    return tokens * top_k * (2 * (LATENT_WIDTH + ROPE_WIDTH) + 4)


def attend_to_shard(
    latent: Tensor, rope: Tensor, cache: Planes, picks: Tensor, shard: Shard, scale: float
) -> Tensor:
    """The vendor multiplies a pick of -1 like any other, so it gets only the rank's own rows."""
    (tokens, top_k), layout = picks.shape, shard.layout
    keys, key_ropes = (latent.new_empty(tokens, top_k, each) for each in (LATENT_WIDTH, ROPE_WIDTH))
    places, counts = picks.new_empty(picks.shape), picks.new_empty(tokens)
    planes = [plane.flatten(0, 1) for plane in cache]
    torch.ops.ascend_sfa.gather_picks(
        *(keys, key_ropes, places, counts),
        *(picks.contiguous(), shard.batch.query_ends, shard.batch.block_table),
        *((*planes, None, None) if is_c8(cache) else (None, *planes)),
        *(layout.block_size, layout.dcp_size, layout.interleave, shard.rank),
        cores_per_token(tokens, layout.dcp_size),
    )
    keys = keys.unsqueeze(2)
    out, largest, total = torch.ops.npu.npu_sparse_flash_attention(
        latent.contiguous().unsqueeze(1),
        keys,
        keys,
        places[:, None, None],
        scale,
        actual_seq_lengths_kv=counts,
        query_rope=rope.contiguous().unsqueeze(1),
        key_rope=key_ropes.unsqueeze(2),
        sparse_block_size=1,
        layout_query="BSND",
        layout_kv="BSND",
        sparse_mode=UNMASKED,
        attention_mode=ABSORBED_MLA,
        return_softmax_lse=True,
    )
    message = latent.new_empty(layout.dcp_size, tokens, shard.own_heads, entry_width(latent.dtype))
    torch.ops.ascend_sfa.pack_partials(
        out.squeeze(1), largest.view(tokens, -1), total.view(tokens, -1), counts, message
    )
    return message


def cores_per_token(tokens: int, dcp_size: int) -> int:
    free = _VECTOR_CORES - -(-tokens // 8)  # one core counts the rows of every eight tokens
    return max(min(free // tokens, _CORES_FOR_ALL_PICKS // dcp_size), 1)


def merge_shards(message: Tensor, out: Tensor | None = None) -> Tensor:
    merged = message.new_empty(*message.shape[1:3], LATENT_WIDTH) if out is None else out
    torch.ops.ascend_sfa.merge_partials(message.flatten(1, 2), merged.view(-1, LATENT_WIDTH))
    return merged
