"""Which models the plugin serves."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from vllm.config import ModelConfig

from vllm_ascend_sfa.cache.formats import INDEXER_WIDTH, LATENT_WIDTH, ROPE_WIDTH
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.options.json_files import read_object

ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")

_REQUIRED_VALUES = {
    "kv_lora_rank": LATENT_WIDTH,
    "qk_rope_head_dim": ROPE_WIDTH,
    "index_head_dim": INDEXER_WIDTH,
    "hidden_act": "silu",
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "llama_4_scaling": None,
}

_WIDEST = 2**20
# The least and the most. The upper ends are far past the published models. They keep a slip of the
# keyboard from becoming a start that runs for hours or out of memory.
_SIZES = {
    "num_hidden_layers": (1, 512),
    "n_routed_experts": (1, 2048),
    "first_k_dense_replace": (0, 512),
    "index_topk": (1, 2**16),
    "vocab_size": (1, 2**24),
    **dict.fromkeys(("n_group", "topk_group", "num_experts_per_tok"), (1, 2048)),
    **dict.fromkeys(("num_attention_heads", "index_n_heads"), (1, 1024)),
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), (1, _WIDEST)),
    **dict.fromkeys(("q_lora_rank", "qk_nope_head_dim", "v_head_dim"), (1, _WIDEST)),
    "moe_layer_freq": (1, 512),
}
_SIZES_OR_NULL = {
    "n_shared_experts": (0, 2048),
    "num_nextn_predict_layers": (0, 512),
    "index_topk_freq": (1, 512),
    "index_skip_topk_offset": (0, 512),
}
_SHARING_DEFAULTS = {"index_topk_freq": 1, "index_skip_topk_offset": 2}


def read_model_config(path: str | PathLike[str]) -> dict[str, Any]:
    """config.json. transformers computes with its sizes before `check_model` can see them."""
    settings = read_object(path)
    if settings.get("architectures") in [[name] for name in ARCHITECTURES]:
        _check_values(settings)
        # transformers and the draft's model class take an absent key, but fail on a null.
        for key in _SHARING_DEFAULTS:
            if key in settings and settings[key] is None:
                del settings[key]
    return settings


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
    _check_values(vars(config))  # again, now with --hf-overrides
    _check_routing(config)
    _settle_topk_sharing(config)


def _check_values(settings: Mapping[str, Any]) -> None:
    given = {key: value for key, value in settings.items() if value is not None or key in _SIZES}
    for key, (least, most) in (_SIZES | _SIZES_OR_NULL).items():
        if key in given and not (type(given[key]) is int and least <= given[key] <= most):
            raise _bad_value(key, given[key], f"a whole number from {least} to {most}")
    for key, kinds, marks in (
        ("index_topk_pattern", str | list, ("F", "S")),
        ("indexer_types", list, ("full", "shared")),
    ):
        value = given.get(key, [])
        if not isinstance(value, kinds) or not all(mark in marks for mark in value):
            raise _bad_value(key, value, f"{marks[0]!r} or {marks[1]!r} for each layer")
    if not isinstance(quantization := given.get("quantization_config", {}), dict):
        raise _bad_value("quantization_config", quantization, "an object")
    for key, kind, name in (
        ("quant_method", str, "a name"),
        ("quantization", dict, "an object"),
        ("weight_block_size", list | None, "a list"),
    ):
        if key in quantization and not isinstance(quantization[key], kind):
            raise _bad_value(f"quantization_config.{key}", quantization[key], name)
    for key in ("modules_to_not_convert", "ignored_layers"):
        names = quantization.get(key) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise _bad_value(f"quantization_config.{key}", names, "a list of names")


def _check_routing(config: Any) -> None:
    experts, groups = config.n_routed_experts, config.n_group
    # A group is ranked by its two best experts.
    if experts % groups or (groups > 1 and experts < 2 * groups):
        raise _bad_value("n_group", groups, f"a count of equal groups of the {experts} experts")
    if config.topk_group > groups:
        raise _bad_value("topk_group", config.topk_group, f"at most n_group, {groups}")
    if config.num_experts_per_tok > (eligible := experts // groups * config.topk_group):
        wanted = f"at most the {eligible} experts of the chosen groups"
        raise _bad_value("num_experts_per_tok", config.num_experts_per_tok, wanted)


def _bad_value(key: str, value: Any, wanted: str) -> ConfigurationError:
    return ConfigurationError(
        f"{key} in config.json", f"it is {value!r}, not {wanted}", "Use the published value"
    )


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
    for key, default in _SHARING_DEFAULTS.items():
        if getattr(config, key, None) is None:
            setattr(config, key, default)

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
