"""The models that the plugin serves. A module here that defines `FAMILY` adds one.

Nothing here imports torch or vLLM, because the tools' `--help` lists the families.
"""

from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, cast

from vllm_ascend_sfa.models.spec import Family, LayerSpec, ModelSpec

if TYPE_CHECKING:
    import torch
    from vllm.config import ModelConfig, VllmConfig

__all__ = ["Family", "LayerSpec", "ModelSpec", "families", "family_of", "model_dtype", "model_spec"]


def families() -> dict[str, Family]:
    """By their `model_type`, in the order of their files' names."""
    modules = (import_module(f"{__name__}.{each.name}") for each in iter_modules(__path__))
    return {each.FAMILY.model_type: each.FAMILY for each in modules if hasattr(each, "FAMILY")}


def family_of(architecture: str) -> Family | None:
    return next((each for each in families().values() if each.architecture == architecture), None)


def model_spec(config: "VllmConfig") -> ModelSpec:
    """The target model, also while its draft is being built."""
    return ModelSpec.of(config.model_config.hf_text_config)


def model_dtype(model: "ModelConfig") -> "torch.dtype":
    """vLLM's annotation still allows the flag's names, which it has resolved by now."""
    return cast("torch.dtype", model.dtype)
