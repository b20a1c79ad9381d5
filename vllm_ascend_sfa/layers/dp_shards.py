"""The DP ranks that shard a weight between them: neighbours of equal TP, PCP and PP rank."""

from functools import cache

import torch.nn.functional as F
from torch import Tensor
from vllm.distributed.parallel_state import (
    GroupCoordinator,
    get_dp_group,
    get_world_group,
    init_model_parallel_group,
)


def own_shard(shards: int) -> int:
    return get_dp_group().rank_in_group % shards if shards > 1 else 0


@cache
def shard_group(shards: int) -> GroupCoordinator:
    """The first call for a size is a collective of the whole deployment."""
    whole = get_dp_group()
    if shards == whole.world_size:
        return whole
    return init_model_parallel_group(
        [
            ranks[first : first + shards]
            for ranks in whole.group_ranks
            for first in range(0, len(ranks), shards)
        ],
        get_world_group().local_rank,
        str(whole.torch_distributed_backend),
        group_name="dp_shards",
    )


def gather_rows(own: Tensor, rows: int, group: GroupCoordinator) -> Tensor:
    """Every rank's rows, one rank after another, each filled up to `rows` with zeros."""
    assert len(own) <= rows, "the ranks agreed on too few rows"
    if missing := rows - len(own):
        own = F.pad(own, (0, 0) * (own.dim() - 1) + (0, missing))
    return group.all_gather(own, dim=0)


def return_columns(columns: Tensor, own_rows: int, group: GroupCoordinator) -> Tensor:
    """From this rank's columns of all gathered rows, all ranks' columns of its own rows."""
    assert group.device_communicator is not None
    by_rank = group.device_communicator.all_to_all_single(columns)
    return by_rank.unflatten(0, (group.world_size, -1))[:, :own_rows].transpose(0, 1).flatten(1)
