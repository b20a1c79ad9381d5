"""Which models the plugin serves."""

from os import PathLike
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from vllm.config import ModelConfig

from vllm_ascend_sfa.cache.formats import INDEXER_WIDTH, LATENT_WIDTH, ROPE_WIDTH
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.models import ModelSpec, families, family_of
from vllm_ascend_sfa.models.spec import TOPK_SHARING_DEFAULTS
from vllm_ascend_sfa.settings.json_files import is_present, read_object
from vllm_ascend_sfa.settings.model_values import bad_value, check_values, rope_positions

_REQUIRED_VALUES = {
    "kv_lora_rank": LATENT_WIDTH,
    "qk_rope_head_dim": ROPE_WIDTH,
    "index_head_dim": INDEXER_WIDTH,
    "hidden_act": "silu",
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "llama_4_scaling": None,
}


def read_model_config(path: str | PathLike[str]) -> dict[str, Any]:
    """config.json. transformers computes with its sizes before `check_model` can see them."""
    settings = read_object(path)
    if settings.get("architectures") in [[each.architecture] for each in families().values()]:
        check_values(settings, str(path))
        # transformers and the draft's model class take an absent key, but fail on a null.
        for key in TOPK_SHARING_DEFAULTS:
            if key in settings and settings[key] is None:
                del settings[key]
        # Asked for MTP, vLLM would divide by a zero here before the plugin could refuse.
        if not settings.get("num_nextn_predict_layers"):
            settings.pop("num_nextn_predict_layers", None)
    return settings


def check_model(model: ModelConfig) -> None:
    if family_of(model.architecture) is None:
        served = " and ".join(each.architecture for each in families().values())
        raise ConfigurationError(
            f"Architecture {model.architecture}",
            f"vllm-ascend-sfa serves only {served}",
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
    file = "config.json or --hf-overrides" if model.hf_overrides else "config.json"
    check_values(vars(config), file)
    _check_routing(config, file)
    _check_length(model.max_model_len, rope_positions(config, file))
    _settle_topk_sharing(config)
    if model.generation_config == "auto":  # vLLM would drop the model's sampling defaults
        is_present(Path(model.model, "generation_config.json"))


def _check_length(length: int, positions: int) -> None:
    """vLLM goes by max_position_embeddings, on which YaRN's tables do not depend."""
    if length > positions:
        raise ConfigurationError(
            f"--max-model-len {length}",
            f"the model's rope tables end at {positions} positions",
            f"Use at most {positions}",
        )


def _check_routing(config: PreTrainedConfig, file: str) -> None:
    experts, groups = config.n_routed_experts, config.n_group
    # A group is ranked by its two best experts.
    if experts % groups or (groups > 1 and experts < 2 * groups):
        wanted = f"a count of equal groups of the {experts} experts"
        raise bad_value("n_group", groups, wanted, file)
    if config.topk_group > groups:
        raise bad_value("topk_group", config.topk_group, f"at most n_group, {groups}", file)
    if config.num_experts_per_tok > (eligible := experts // groups * config.topk_group):
        wanted = f"at most the {eligible} experts of the chosen groups"
        raise bad_value("num_experts_per_tok", config.num_experts_per_tok, wanted, file)


def _settle_topk_sharing(config: PreTrainedConfig) -> None:
    """Make vLLM's model class reuse top-k in every layer that has no indexer weights.

    vLLM reads the pattern, or the frequency and offset, and fails on a null. transformers reads
    `indexer_types`, which also tells which layers have no weights.
    """
    for key, default in TOPK_SHARING_DEFAULTS.items():
        if getattr(config, key, None) is None:
            setattr(config, key, default)

    layers = range(config.num_hidden_layers)
    kinds = (getattr(config, "indexer_types", None) or [])[: len(layers)]
    weightless = {layer for layer, kind in enumerate(kinds) if kind == "shared"}
    pattern = getattr(config, "index_topk_pattern", None)
    if pattern is None and config.index_topk_freq == 1 and weightless:
        pattern = "".join("S" if layer in weightless else "F" for layer in layers)
        config.index_topk_pattern = pattern

    reusing = ModelSpec.of(config).reusing_layers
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
