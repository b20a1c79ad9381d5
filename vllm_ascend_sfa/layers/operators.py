"""The operators for the model that is being built."""

from functools import cache
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig

from vllm_ascend_sfa.cache.formats import CacheFormat
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.ops.contract import Implementation, Operators, Routing
from vllm_ascend_sfa.ops.selection import choose_operator
from vllm_ascend_sfa.ops.shapes import OperatorShapes
from vllm_ascend_sfa.options.additional import attention_window
from vllm_ascend_sfa.options.formats import indexer_cache_format, main_cache_format
from vllm_ascend_sfa.options.operators import forced_portable


def operators_for(config: VllmConfig, layer: int | None = None) -> Operators:
    """Layers share the choice of each operator, so its probe and its warning come once."""
    uses_graphs = config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
    chip = current_device().chip()
    return _choose(operator_shapes(config, layer), chip, forced_portable(config), uses_graphs)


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
    name: str, shapes: OperatorShapes, chip: str | None, forced: frozenset[str], uses_graphs: bool
) -> Implementation:
    device = current_device()
    new_graph = device.new_graph if uses_graphs else None
    return choose_operator(name, shapes, chip, torch.device(device.type), forced, new_graph)
