"""A DCP decode from torch operations and the partial attention."""

from torch import Tensor

from vllm_ascend_sfa.cache.batch import request_of_tokens
from vllm_ascend_sfa.cache.formats import Planes
from vllm_ascend_sfa.ops.attention import PARTIAL_ATTENTION, PARTIAL_ATTENTION_C8
from vllm_ascend_sfa.ops.dcp.message import Shard, pack, unpack
from vllm_ascend_sfa.ops.operator import Operators
from vllm_ascend_sfa.ops.quantise import is_c8


def attend_to_shard(
    ops: Operators,
    latent: Tensor,
    rope: Tensor,
    cache: Planes,
    picks: Tensor,
    shard: Shard,
    scale: float,
) -> Tensor:
    def own_slots() -> Tensor:
        requests = request_of_tokens(shard.batch.query_ends, picks.shape[0]).unsqueeze(1)
        return shard.layout.picked_slots(shard.batch.block_table, requests, picks, shard.rank)

    attend = ops[PARTIAL_ATTENTION_C8 if is_c8(cache) else PARTIAL_ATTENTION]
    out, lse = attend(latent, rope, cache, shard.remembered(own_slots), scale)
    return pack(out.to(latent.dtype), lse, shard.layout.dcp_size, shard.own_heads)


def merge_shards(message: Tensor, out: Tensor | None = None) -> Tensor:
    outputs, lse = unpack(message)
    merged = (outputs * lse.softmax(0).unsqueeze(-1)).sum(0)
    return merged.to(message.dtype) if out is None else out.copy_(merged)
