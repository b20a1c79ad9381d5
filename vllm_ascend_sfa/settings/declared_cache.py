"""The main cache's type, where a checkpoint declares one in its `quantization_config`."""

import torch
from vllm.config import ModelConfig
from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype
from vllm.v1.kv_cache_interface import KVQuantMode

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.models import model_dtype
from vllm_ascend_sfa.settings.formats import resolve_dtype

_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")
_WEIGHT_KEYS = ("quant_algo", "config_groups", "quantized_layers")
# These write the keys above. Any other method quantises weights merely by being named.
_DECLARING_METHODS = ("", "modelopt", "compressed-tensors")
_DTYPES = {"fp8": "fp8", "float8": "fp8", "fp8_e4m3": "fp8", "int8": "int8", "none": "auto"}


class _Bf16:
    """A name for "bfloat16" that vLLM leaves alone. For DeepSeek it turns its own into "auto"."""

    name = "bf16"

    def torch_dtype(self) -> torch.dtype:
        return torch.bfloat16

    def quant_mode(self) -> KVQuantMode:
        return KVQuantMode.NONE


def settle_cache_dtype(asked: str, model: ModelConfig) -> str:
    """Get the flag past vLLM as it was given, for `given_cache_dtype`."""
    resolve_dtype("--kv-cache-dtype", asked, model_dtype(model))
    forget_mere_declaration(model)
    if asked != "bfloat16":
        return asked
    if not is_known_kv_cache_dtype(_Bf16.name):
        register_kv_cache_dtype(_Bf16.name)(_Bf16)
    return _Bf16.name


def given_cache_dtype(settled: str) -> str:
    return "bfloat16" if settled == _Bf16.name else settled


def follow_declaration(asked: str, model: ModelConfig) -> str:
    """Replace `auto` by the declared type. From here on, `auto` is the model's own dtype."""
    declared = _declaration(_quantization_fields(model))
    return asked if declared is None or asked != "auto" else _dtype_of(declared)


def forget_mere_declaration(model: ModelConfig) -> None:
    """If the declaration is all there is, `model` is not quantised: its weights are not."""
    fields = _quantization_fields(model)
    names_weights = any(map(fields.get, _WEIGHT_KEYS))
    only_declares = fields.get("quant_method", "") in _DECLARING_METHODS and not names_weights
    if _declaration(fields) is not None and only_declares:
        model.quantization = None


def _quantization_fields(model: ModelConfig) -> dict[str, object]:
    saved = getattr(model.hf_config, "quantization_config", None) or {}
    return saved | saved.get("quantization", {})  # ModelOpt nests them


def _declaration(fields: dict[str, object]) -> object:
    return next(filter(None, map(fields.get, _CACHE_KEYS)), None)


def _dtype_of(declared: object) -> str:
    name = str(declared)
    if isinstance(declared, dict):
        name = f"{declared.get('type')}{declared.get('num_bits')}"
    if name.lower() not in _DTYPES:
        raise ConfigurationError(
            "--kv-cache-dtype auto",
            f"the checkpoint declares the cache type {declared!r}, which has no format here",
            "Choose int8, fp8 or the model's dtype",
        )
    return _DTYPES[name.lower()]
