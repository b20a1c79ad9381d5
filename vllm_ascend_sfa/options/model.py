"""Which models the plugin serves."""

from typing import Any

from vllm.config import ModelConfig

from vllm_ascend_sfa.cache.formats import INDEXER_WIDTH, LATENT_WIDTH, ROPE_WIDTH
from vllm_ascend_sfa.errors import ConfigurationError

ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")

_REQUIRED_VALUES = {
    "kv_lora_rank": LATENT_WIDTH,
    "qk_rope_head_dim": ROPE_WIDTH,
    "index_head_dim": INDEXER_WIDTH,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "llama_4_scaling": None,
}


def check_model(model: ModelConfig) -> None:
    if model.architecture not in ARCHITECTURES:
        raise ConfigurationError(
            f"Architecture {model.architecture}",
            f"vllm-ascend-sfa serves only {' and '.join(ARCHITECTURES)}",
            "Serve it with another platform plugin, chosen through VLLM_PLUGINS",
        )
    config = model.hf_text_config
    for key, required in _REQUIRED_VALUES.items():
        if (value := getattr(config, key, None)) != required:
            raise ConfigurationError(
                f"{key} in config.json",
                f"it is {value!r}, and the operators are built for {required!r}",
                "Use a checkpoint with the published value, or supply it through --hf-overrides",
            )
    _settle_topk_sharing(config)


def reusing_layers(config: Any) -> set[int]:
    """The layers that attend to an earlier layer's top-k, by the rule of vLLM's model class."""
    layers = range(config.num_hidden_layers)
    if (pattern := getattr(config, "index_topk_pattern", None)) is not None:
        return {layer for layer, mark in zip(layers, pattern, strict=False) if mark == "S"}
    first = config.index_skip_topk_offset - 1
    return {layer for layer in layers if max(layer - first, 0) % config.index_topk_freq}


def _settle_topk_sharing(config: Any) -> None:
    """Make vLLM's model class reuse top-k in every layer that has no indexer weights.

    vLLM reads the pattern, or the frequency and offset, and fails on a null. transformers reads
    `indexer_types`, which also tells which layers have no weights.
    """
    for key, default in (("index_topk_freq", 1), ("index_skip_topk_offset", 2)):
        if getattr(config, key, None) is None:
            setattr(config, key, default)
    if config.index_topk_freq < 1:
        raise ConfigurationError("index_topk_freq", "it is below 1", "Use 1 to share nothing")

    layers = range(config.num_hidden_layers)
    kinds = (getattr(config, "indexer_types", None) or [])[: len(layers)]
    weightless = {layer for layer, kind in enumerate(kinds) if kind == "shared"}
    pattern = getattr(config, "index_topk_pattern", None)
    if pattern is None and config.index_topk_freq == 1 and weightless:
        pattern = "".join("S" if layer in weightless else "F" for layer in layers)
        config.index_topk_pattern = pattern

    reusing = reusing_layers(config)
    schedule = (
        "index_topk_freq and index_skip_topk_offset" if pattern is None else "index_topk_pattern"
    )
    if 0 in reusing:
        raise ConfigurationError(
            schedule, "layer 0 has no earlier top-k to reuse", "Let layer 0 compute its own"
        )
    if missing := sorted(weightless - reusing):
        raise ConfigurationError(
            schedule,
            f"layers {missing} would compute top-k, but indexer_types gives them no indexer",
            "Let them reuse it, or override indexer_types if the checkpoint has their weights",
        )
