"""Which NPU a rank runs on."""

import os
from typing import TYPE_CHECKING

from vllm_ascend_sfa.errors import ConfigurationError

if TYPE_CHECKING:
    from vllm.config import ParallelConfig

VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"


def check_visible_order() -> None:
    """Explain an empty machine: CANN hides every NPU, silently, unless the ids ascend."""
    ids = _visible_ids()
    if ids != (ascending := sorted(set(ids))):
        raise ConfigurationError(
            f"{VISIBLE_DEVICES}={os.environ[VISIBLE_DEVICES]}",
            "CANN shows no NPU unless the ids ascend",
            f"Set it to {','.join(map(str, ascending))}",
        )


def visible_index(parallel: "ParallelConfig", local_rank: int, num_visible: int) -> int:
    """The index that torch knows this rank's NPU by."""
    assigned = parallel.assigned_physical_gpu_ids
    index = parallel.get_local_gpu_index(local_rank)
    if assigned is not None:
        # Off CUDA, vLLM gives a data-parallel engine its own share, which needs no further offset.
        is_own_share = len(assigned) <= parallel.world_size
        index = _index_of_assigned(assigned, local_rank if is_own_share else index)
    if index >= num_visible:
        raise ConfigurationError(
            VISIBLE_DEVICES,
            f"a rank needs NPU {index}, counting from 0, and only {num_visible} can be seen",
            "List more NPUs in it, with commas and no spaces, or use fewer ranks",
        )
    return index


def _index_of_assigned(assigned: list[int], position: int) -> int:
    if position >= len(assigned):
        raise ConfigurationError(
            "--device-ids",
            f"this host runs more ranks than it has NPUs assigned, {assigned}",
            "Give one id for each rank",
        )
    physical, visible = assigned[position], _visible_ids()
    if not visible:
        return physical
    if physical not in visible:
        raise ConfigurationError(
            VISIBLE_DEVICES, f"it hides NPU {physical}, which is assigned to a rank", "Add that id"
        )
    return visible.index(physical)


def _visible_ids() -> list[int]:
    return [int(id_) for id_ in os.environ.get(VISIBLE_DEVICES, "").split(",") if id_.isdigit()]
