"""The operators for the model that is being built."""

from functools import cache
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed.parallel_state import get_world_group

from vllm_ascend_sfa.cache.formats import CacheFormat
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.ops.contract import Implementation, Operators, Routing
from vllm_ascend_sfa.ops.selection import Use, choose_operator, pool_findings, run_probes
from vllm_ascend_sfa.ops.shapes import OperatorShapes
from vllm_ascend_sfa.settings.additional import attention_window
from vllm_ascend_sfa.settings.formats import indexer_cache_format, main_cache_format
from vllm_ascend_sfa.settings.operators import forced_portable

_agreed: dict[Use, str | None] = {}


def agree_on_operators(config: VllmConfig) -> None:
    """Run the probes, and pool their results. Every rank calls this once, before it builds layers.

    Layers cannot do it: pipeline stages build different ones, and only the last builds the draft.
    The world group spans data-parallel engines too, which share the MoE's collectives.
    """
    device, forced = current_device(), forced_portable(config)
    if (chip := device.chip()) is None:
        return
    uses = [use for use in operator_uses(config) if use[0] not in forced]
    new_graph = device.new_graph if uses_graphs(config) else None
    own: Any
    try:
        own = run_probes(uses, chip, torch.device(device.type), new_graph)
    except ConfigurationError as dead_device:  # the others are waiting to hear from this rank
        own = dead_device
    world = get_world_group()
    by_rank = [own] * world.world_size
    torch.distributed.all_gather_object(by_rank, own, group=world.cpu_group)
    for rank, outcome in enumerate(by_rank):
        if isinstance(outcome, ConfigurationError):
            operator, cause, remedy = outcome.args
            raise ConfigurationError(f"{operator} on rank {rank}", cause, remedy)
    _agreed.update(pool_findings(by_rank))


def operator_uses(config: VllmConfig) -> list[Use]:
    """What the layers of all stages, and of the draft, will ask for."""
    depth = config.model_config.hf_text_config.num_hidden_layers
    layers = [operator_shapes(config, layer) for layer in (*range(depth), None)]
    if config.speculative_config is not None:
        draft = config.speculative_config.apply_draft_overrides(config)
        layers += [operator_shapes(draft, layer) for layer in (depth, None)]
    uses = ((name, shapes.seen_by(name)) for shapes in layers for name in shapes.used_operators)
    return list(dict.fromkeys(uses))


def uses_graphs(config: VllmConfig) -> bool:
    return config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE


def operators_for(config: VllmConfig, layer: int | None = None) -> Operators:
    """Layers share the choice of each operator, so its probe and its warning come once."""
    return _choose(operator_shapes(config, layer), *_settings(config))


def fallbacks(config: VllmConfig) -> dict[str, str]:
    """Why an operator is not the device's first choice, for each one of the model that is not."""
    chosen = ((use[0], _choose_one(*use, *_settings(config))) for use in operator_uses(config))
    return {name: each.reason for name, each in chosen if each.reason}


def _settings(config: VllmConfig) -> tuple[str | None, frozenset[str], bool]:
    return current_device().chip(), forced_portable(config), uses_graphs(config)


def operator_shapes(config: VllmConfig, layer: int | None = None) -> OperatorShapes:
    model, parallel = config.model_config.hf_text_config, config.parallel_config
    dcp, pcp = parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size
    heads = model.num_attention_heads // parallel.tensor_parallel_size
    # The MoE ranks divide either the experts or the width of each.
    moe_ranks = parallel.tensor_parallel_size * pcp * parallel.data_parallel_size
    expert_shares = moe_ranks if parallel.enable_expert_parallel else 1
    return OperatorShapes(
        dtype=config.model_config.dtype,
        hidden_size=model.hidden_size,
        heads=heads,
        dcp_heads=heads * dcp // pcp if dcp > 1 else None,  # PCP ranks hold the same heads
        indexer_heads=model.index_n_heads,
        top_k=model.index_topk,
        block_size=config.cache_config.block_size,
        main_c8=_c8_dtype(main_cache_format(config)),
        indexer_c8=_c8_dtype(indexer_cache_format(config, layer)),
        num_experts=model.n_routed_experts,
        local_experts=-(-model.n_routed_experts // expert_shares),
        expert_width=model.moe_intermediate_size * expert_shares // moe_ranks,
        routing=Routing(
            model.num_experts_per_tok, model.n_group, model.topk_group, model.norm_topk_prob
        ),
        weight_operators=getattr(config.quant_config, "operators", OperatorShapes.weight_operators),
        windowed=layer is not None and attention_window(config, layer) is not None,
    )


def _c8_dtype(cache_format: CacheFormat) -> torch.dtype | None:
    return cache_format.dtype if cache_format.quantised else None


@cache
def _choose(shapes: OperatorShapes, *settings: Any) -> Operators:
    names = shapes.used_operators
    return Operators({name: _choose_one(name, shapes.seen_by(name), *settings) for name in names})


@cache
def _choose_one(
    name: str, shapes: OperatorShapes, chip: str | None, forced: frozenset[str], graphs: bool
) -> Implementation:
    device = current_device()
    new_graph = device.new_graph if graphs else None
    where = torch.device(device.type)
    return choose_operator(name, shapes, chip, where, forced, new_graph, _agreed)
