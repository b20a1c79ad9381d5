"""Using each process group once at start-up.

HCCL connects a group, and takes its buffers, in the group's first collective. The memory profile
runs neither attention, nor the pipeline, nor every exchange between experts, so those buffers would
come after the caches had taken the room. Ranks must also meet within HCCL_CONNECT_TIMEOUT, and
loading weights sets them further apart.
"""

import torch
import torch.distributed as dist
from vllm.distributed import parallel_state


def connect_groups(
    device: torch.device, token_group: dist.ProcessGroup | None, uses_ep_group: bool = False
) -> None:
    """`token_group` carries the sampled tokens back to the earlier stages of a pipeline."""
    for group in (
        parallel_state.get_tp_group(),
        parallel_state.get_dcp_group(),
        parallel_state.get_pcp_group(),
        parallel_state.get_dp_group(),
    ):
        connect_collectives(group.device_group, device)
    if uses_ep_group:
        connect_collectives(parallel_state.get_ep_group().device_group, device)
    if token_group is not None:
        connect_pipeline(parallel_state.get_pp_group().device_group, token_group, device)


def connect_collectives(group: dist.ProcessGroup, device: torch.device) -> None:
    """Run each kind of collective, since their algorithms link different pairs of ranks."""
    if group.size() == 1:
        return
    own, everyone = torch.zeros(1, device=device), torch.zeros(group.size(), device=device)
    dist.all_reduce(own, group=group)
    dist.all_gather_single(everyone, own, group=group)
    dist.all_to_all_single(torch.empty_like(everyone), everyone, group=group)
    dist.broadcast(own, group=group, group_src=0)


def connect_pipeline(
    stages: dist.ProcessGroup, token_group: dist.ProcessGroup, device: torch.device
) -> None:
    message = torch.zeros(1, device=device)
    stage, last = stages.rank(), stages.size() - 1
    if stage > 0:
        dist.recv(message, group=stages, group_src=stage - 1)
    if stage < last:
        dist.send(message, group=stages, group_dst=stage + 1)
    dist.broadcast(message, group=token_group, group_src=last)
