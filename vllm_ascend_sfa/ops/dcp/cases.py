"""Probe cases of a DCP decode."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.batch import PagedBatch
from vllm_ascend_sfa.cache.formats import LATENT_WIDTH
from vllm_ascend_sfa.cache.layouts import ShardedLayout
from vllm_ascend_sfa.ops.attention.cases import LSE_ERROR, attention_inputs
from vllm_ascend_sfa.ops.cases import HALF_ERROR, TOKENS, Inputs, ProbeCase
from vllm_ascend_sfa.ops.dcp.message import NO_KEYS, Shard, pack, unpack


def attend_to_shard(inputs: Inputs) -> list[ProbeCase]:
    shapes = inputs.shapes
    picks, *batch = inputs.placed(inputs.host_picks()[1], *inputs.host_batch())
    layout = ShardedLayout(shapes.block_size, shapes.dcp_size, shapes.interleave)
    shard = Shard(PagedBatch(*batch), 0, layout, shapes.heads)

    def read(message: Tensor) -> Sequence[Tensor]:
        out, lse = unpack(message.cpu())
        return out.transpose(0, 1).flatten(1, 2), lse.masked_fill(lse == NO_KEYS, -torch.inf)

    arguments = *attention_inputs(inputs, shapes.dcp_heads or shapes.heads), picks, shard, 0.07
    return [ProbeCase(arguments, (HALF_ERROR, LSE_ERROR), read)]


def merge_shards(inputs: Inputs) -> list[ProbeCase]:
    ranks, heads = inputs.shapes.dcp_size, inputs.shapes.heads
    out = inputs.host_normal(TOKENS, ranks * heads, LATENT_WIDTH)
    lse = 3 * inputs.host_normal(TOKENS, ranks * heads).float()
    # The first rank owns nothing of one token, and no rank anything of another.
    for without_keys in ((0, slice(heads)), (1, slice(None))):
        out[without_keys], lse[without_keys] = 0.0, -torch.inf
    return [ProbeCase(inputs.placed(pack(out, lse, ranks, heads)), (HALF_ERROR,))]
