"""Each layer's window, cache formats and top-k source, from the model and the user's settings."""

from vllm.config import SpeculativeConfig, VllmConfig

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.models import LayerSpec, ModelSpec, model_spec
from vllm_ascend_sfa.settings.formats import (
    draft_cache_format,
    indexer_cache_format,
    main_cache_format,
)
from vllm_ascend_sfa.settings.parsed import settings_of


def layer_spec(config: VllmConfig, index: int) -> LayerSpec:
    """By the layer's number in the whole model, in which the draft follows the target's last."""
    model, draft = model_spec(config), config.speculative_config
    is_draft, topk_source = index >= model.num_layers, model.topk_source(index)
    if is_draft and draft is not None:
        model = _draft_model(draft)
    return LayerSpec(
        model=model,
        index=index,
        is_draft=is_draft,
        topk_source=topk_source,
        window=settings_of(config).window(index, config.model_config.max_model_len),
        main_format=draft_cache_format(config) if is_draft else main_cache_format(config),
        indexer_format=indexer_cache_format(config, index),
    )


def layer_specs(config: VllmConfig) -> list[LayerSpec]:
    """The layers of all pipeline stages, then the draft's if the engine drafts."""
    count = model_spec(config).num_layers + (config.speculative_config is not None)
    return [layer_spec(config, index) for index in range(count)]


def keys_always_picked(config: VllmConfig) -> int:
    """A query with at most this many keys attends to them all, in every layer.

    Every layer's window counts, since a layer that reuses picks inherits what another has left out.
    """
    return min(
        min(each.model.top_k, each.window or each.model.top_k) for each in layer_specs(config)
    )


def _draft_model(draft: SpeculativeConfig) -> ModelSpec:
    """A draft may come from a folder of its own, whose family vLLM does not compare."""
    try:
        return ModelSpec.of(draft.draft_model_config.hf_text_config)
    except AttributeError as missing:
        raise ConfigurationError(
            "model in --speculative-config",
            f"its config.json has no {missing.name}",
            "Use an MTP layer of the target's family",
        ) from None
