"""How much memory is left for the caches."""

from typing import NamedTuple

from vllm.config import set_current_vllm_config

from vllm_ascend_sfa.attention.layer import AttentionLayer
from vllm_ascend_sfa.device.base import Device
from vllm_ascend_sfa.ops.workspace import workspace_bytes
from vllm_ascend_sfa.worker.runner import AscendSFAModelRunner


class MemoryProfile(NamedTuple):
    """Bytes on one rank."""

    spare: int  # the budget less the weights and whatever else stays allocated
    activations: int  # measured on the largest batch
    workspace: int  # bounds on what the caches' operators allocate, which that run leaves out
    graphs: int

    @property
    def for_caches(self) -> int:
        return self.spare - self.activations - self.workspace - self.graphs

    def __str__(self) -> str:
        spare, activations, workspace, graphs = (f"{size / 2**20:,.0f} MiB" for size in self)
        return (
            f"{spare} is left beside the weights; activations take {activations}, "
            f"the workspace {workspace} and graphs {graphs}"
        )


def profile_memory(runner: AscendSFAModelRunner, device: Device) -> MemoryProfile:
    config = runner.vllm_config
    with set_current_vllm_config(config):
        activations = device.peak_memory(runner.profile_run)
    spare = device.spare_memory(
        config.cache_config.resolved_gpu_memory_utilization,
        config.parallel_config.local_world_size,
        runner.get_model(),
    )

    attention = runner.cache_layers(AttentionLayer)[0]
    tiles = workspace_bytes(runner.device)
    workspace = tiles + attention.dcp_workspace_bytes(runner.max_model_len, runner.max_num_reqs)
    # The graphs' shared pool holds the largest captured decode step apart from eager memory.
    graphs = 0
    if captured := config.compilation_config.max_cudagraph_capture_size:
        graphs = activations * captured // runner.max_num_tokens
        graphs += tiles + attention.dcp_workspace_bytes(0, captured)
    return MemoryProfile(spare, activations, workspace, graphs)
