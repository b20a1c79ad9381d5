"""How much memory is left for the caches."""

from typing import NamedTuple

from vllm.config import ParallelConfig, set_current_vllm_config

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


def ranks_on_host(parallel: ParallelConfig) -> int:
    return parallel.local_world_size * max(parallel.data_parallel_size_local, 1)


def profile_memory(runner: AscendSFAModelRunner, device: Device) -> MemoryProfile:
    config = runner.vllm_config
    with set_current_vllm_config(config):
        activations = device.peak_memory(runner.profile_run)
    spare = device.spare_memory(
        config.cache_config.resolved_gpu_memory_utilization,
        ranks_on_host(config.parallel_config),
        runner.get_model(),
    )

    # The draft's rows may be wider than the target's.
    layers = runner.cache_layers(AttentionLayer)
    attention = max(layers, key=lambda layer: layer.spec.format.bytes_per_token)
    decode_tokens = min(runner.max_num_reqs * runner.decode_query_len, runner.max_num_tokens)
    tiles = workspace_bytes(runner.device)
    workspace = tiles + attention.dcp_workspace_bytes(runner.max_model_len, decode_tokens)
    # The graphs' shared pool holds the largest captured decode step apart from eager memory.
    graphs = 0
    if captured := config.compilation_config.max_cudagraph_capture_size:
        graphs = activations * captured // runner.max_num_tokens
        graphs += tiles + attention.dcp_workspace_bytes(0, captured)
    return MemoryProfile(spare, activations, workspace, graphs)
