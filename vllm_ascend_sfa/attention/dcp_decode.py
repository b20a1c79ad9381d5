"""Decode under DCP: every rank attends to its own shard for all heads, and the results are merged.

Ranks of a DCP group differ in their heads (TP), or hold the same ones (PCP), or both. A layer takes
at most one gather and one exchange in every such layout.
"""

import torch
from vllm.distributed.parallel_state import get_dcp_group, get_pcp_group, get_tp_group

from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH
from vllm_ascend_sfa.device.communicator import AscendSFACommunicator
from vllm_ascend_sfa.ops.attention import PART_QUERY
from vllm_ascend_sfa.ops.attention.query import packed_query
from vllm_ascend_sfa.ops.dcp.kernels import gathered_rows_bytes
from vllm_ascend_sfa.ops.operator import Operators

# Queries, partial results, the message out, the message in and its weighted copy.
_COPIES_WHILE_MERGING = 5


def exchange_workspace_bytes(dcp_size: int, tokens: int, heads: int, top_k: int) -> int:
    if dcp_size == 1:
        return 0
    values = _COPIES_WHILE_MERGING * dcp_size * tokens * heads * (LATENT_WIDTH + ROPE_WIDTH)
    # The portable path holds fp32 values. The kernels hold 16-bit ones, and the picked rows.
    return max(4 * values, 2 * values + gathered_rows_bytes(tokens, top_k))


def gather_heads(
    ops: Operators, latent: torch.Tensor, rope: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The query heads of the whole DCP group, each once."""
    dcp, pcp = get_dcp_group(), get_pcp_group()
    if dcp.world_size == pcp.world_size:
        return latent, rope
    holders = dcp if pcp.world_size == 1 else get_tp_group()
    # A gather along the heads would be a copy of its own, before the one that parts the halves.
    return ops[PART_QUERY](holders.all_gather(packed_query(latent, rope).unsqueeze(0), dim=0))


def exchange(message: torch.Tensor) -> torch.Tensor:
    """Send each rank its part of a message, as words that no backend converts."""
    communicator = get_dcp_group().device_communicator
    assert isinstance(communicator, AscendSFACommunicator)
    return communicator.all_to_all_single(message.view(torch.int32)).view(message.dtype)
