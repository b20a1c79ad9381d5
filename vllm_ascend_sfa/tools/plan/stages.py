"""The engine's own model, built on the meta device for the first rank of each pipeline stage."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed.parallel_state import single_pp_stage
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.deepseek_v2 import DeepseekV2DecoderLayer
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.kv_cache_interface import KVCacheLayerConfig
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

from vllm_ascend_sfa.cache.layer import CacheLayer
from vllm_ascend_sfa.checkpoint.checkpoint import Checkpoint
from vllm_ascend_sfa.checkpoint.loader import keeps_draft_head
from vllm_ascend_sfa.layers import register_layers
from vllm_ascend_sfa.models import model_dtype, model_spec
from vllm_ascend_sfa.moe.balancing import balancing_bytes
from vllm_ascend_sfa.operators import operator_workspace_bytes
from vllm_ascend_sfa.runner.memory import weight_bytes
from vllm_ascend_sfa.runner.shims import planning_shims

# Tiles have one size on the CPU, and another on every other device.
_NOT_THE_CPU = torch.device("meta")


class LayerWeights(NamedTuple):
    """A rank's bytes of one layer."""

    routed: int
    others: int


class Stage(NamedTuple):
    weight_bytes: int
    last_layer: LayerWeights
    balancing_bytes: int
    operator_workspace: int
    caches: list[CacheLayer]
    cache_configs: dict[str, KVCacheLayerConfig]


@dataclass
class GroupShape:
    """As much of a process group as building a model asks for."""

    world_size: int
    rank_in_group: int = 0

    @property
    def is_first_rank(self) -> bool:
        return self.rank_in_group == 0

    @property
    def is_last_rank(self) -> bool:
        return self.rank_in_group == self.world_size - 1

    @property
    def device_group(self) -> "GroupShape":
        return self

    def size(self) -> int:
        return self.world_size


def build_stages(config: VllmConfig) -> list[Stage]:
    register_layers()
    stages = range(config.parallel_config.pipeline_parallel_size)
    return [_build_stage(config, stage) for stage in stages]


def _build_stage(config: VllmConfig, stage: int) -> Stage:
    parallel = config.parallel_config
    tp, pcp = parallel.tensor_parallel_size, parallel.prefill_context_parallel_size
    # Where experts do not divide evenly, the first ranks get one more.
    groups = {
        "TP": GroupShape(tp),
        "PCP": GroupShape(pcp),
        "DCP": GroupShape(parallel.decode_context_parallel_size),
        "DP": GroupShape(parallel.data_parallel_size),
        "EP": GroupShape(tp * pcp * parallel.data_parallel_size),
        "PP": GroupShape(parallel.pipeline_parallel_size, stage),
        "PP_SINGLE_STAGE": GroupShape(1) if parallel.pipeline_parallel_size > 1 else None,
    }
    workspace = operator_workspace_bytes(config, _NOT_THE_CPU)
    layers = config.compilation_config.static_forward_context
    layers.clear()
    with (
        planning_shims(groups),
        set_current_vllm_config(config),
        set_default_torch_dtype(model_dtype(config.model_config)),
        torch.device("meta"),
    ):
        models = [initialize_model(config)]
        if config.speculative_config is not None and stage == parallel.pipeline_parallel_size - 1:
            models += _build_draft(config, models[0])
        caches = [layer for layer in layers.values() if isinstance(layer, CacheLayer)]
        weights = weight_bytes(models), _last_layer(models[0]), balancing_bytes(models, config)
        return Stage(*weights, workspace, caches, get_kv_cache_layer_configs(config))


def _last_layer(model: torch.nn.Module) -> LayerWeights:
    def size(module: torch.nn.Module) -> int:
        return sum(parameter.nbytes for parameter in module.parameters())

    *_, layer = (each for each in model.modules() if isinstance(each, DeepseekV2DecoderLayer))
    routed = sum(size(each) for each in layer.modules() if isinstance(each, RoutedExperts))
    return LayerWeights(routed, size(layer) - routed)


def _build_draft(config: VllmConfig, target: torch.nn.Module) -> list[torch.nn.Module]:
    """The draft, and modules as large as the tensors that the loader would add to it."""
    with single_pp_stage():
        modules = [load_eagle_model(target, config)]
    checkpoint = getattr(config.quant_config, "checkpoint", Checkpoint())
    if keeps_draft_head(checkpoint, model_spec(config)):
        modules.append(torch.nn.Embedding(*target.get_parameter("lm_head.weight").shape))
    if checkpoint.has_rotation:
        width = model_spec(config).hidden_size
        modules.append(torch.nn.Linear(width, width, bias=False))
    return modules
