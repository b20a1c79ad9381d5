"""Decode under DCP: every rank attends to its own shard for all heads, and the results are merged.

Ranks of a DCP group differ in their heads (TP), or hold the same ones (PCP), or both. A layer takes
at most one gather and one exchange in every such layout.
"""

import torch
from vllm.distributed.parallel_state import get_dcp_group, get_pcp_group, get_tp_group

from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH
from vllm_ascend_sfa.ops.attention.merge import merge_partials
from vllm_ascend_sfa.ops.attention.query import packed_query

# Queries, partial results, the message out, the message in and its weighted copy.
_COPIES_WHILE_MERGING = 5


def exchange_workspace_bytes(dcp_size: int, tokens: int, heads: int) -> int:
    if dcp_size == 1:
        return 0
    return _COPIES_WHILE_MERGING * dcp_size * tokens * heads * (LATENT_WIDTH + ROPE_WIDTH) * 4


def gather_heads(latent: torch.Tensor, rope: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The query heads of the whole DCP group, each once."""
    dcp, pcp = get_dcp_group(), get_pcp_group()
    if dcp.world_size == pcp.world_size:
        return latent, rope
    holders = dcp if pcp.world_size == 1 else get_tp_group()
    query = holders.all_gather(packed_query(latent, rope), dim=1)
    return query[..., :LATENT_WIDTH], query[..., LATENT_WIDTH:]


def merge_shards(out: torch.Tensor, lse: torch.Tensor, own_heads: int) -> torch.Tensor:
    """Send each rank its heads of this shard's result, and merge what comes back.

    The output travels in its own type and the log-sum-exp in fp32, as the words of one message.
    """
    dcp = get_dcp_group()
    words = torch.cat([out.view(torch.int32), lse.unsqueeze(-1).view(torch.int32)], -1)
    by_holder = words.unflatten(1, (-1, own_heads)).movedim(1, 0)
    # DCP ranks are ordered PCP first, so each PCP rank gets the same sequence of head shares.
    message = by_holder.repeat(dcp.world_size // by_holder.shape[0], 1, 1, 1)
    received = dcp.device_communicator.all_to_all_single(message)
    outputs, lses = received.view(out.dtype)[..., :LATENT_WIDTH], received.view(lse.dtype)[..., -1]
    return merge_partials(outputs, lses).to(out.dtype)
