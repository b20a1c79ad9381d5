"""The main cache's type, where a checkpoint declares one in its `quantization_config`."""

from typing import Any

from vllm.config import ModelConfig

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.settings.formats import resolve_dtype
from vllm_ascend_sfa.settings.record import option_record

_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")
_WEIGHT_KEYS = ("quant_algo", "config_groups", "quantized_layers")
# These write the keys above. Any other method quantises weights merely by being named.
_DECLARING_METHODS = ("", "modelopt", "compressed-tensors")
_DTYPES = {"fp8": "fp8", "float8": "fp8", "fp8_e4m3": "fp8", "int8": "int8", "none": "auto"}


def settle_cache_dtype(asked: str, model: ModelConfig) -> str:
    """Replace `auto` by the declared type. From here on, `auto` is the model's own dtype.

    If the declaration is all there is, `model` stops counting as quantised: its weights are not.
    """
    if asked != "auto":
        # vLLM is about to turn "bfloat16" into "auto", whatever the model's dtype.
        resolve_dtype("--kv-cache-dtype", asked, model.dtype)
    option_record(model).cache_dtype_flag = asked
    saved = getattr(model.hf_config, "quantization_config", None) or {}
    fields = saved | saved.get("quantization", {})  # ModelOpt nests them
    declared = next(filter(None, map(fields.get, _CACHE_KEYS)), None)
    if declared is None:
        return asked
    if fields.get("quant_method", "") in _DECLARING_METHODS and not any(
        map(fields.get, _WEIGHT_KEYS)
    ):
        model.quantization = None
    return _dtype_of(declared) if asked == "auto" else asked


def _dtype_of(declared: Any) -> str:
    is_scheme = isinstance(declared, dict)
    name = f"{declared.get('type')}{declared.get('num_bits')}" if is_scheme else str(declared)
    if name.lower() not in _DTYPES:
        raise ConfigurationError(
            "--kv-cache-dtype auto",
            f"the checkpoint declares the cache type {declared!r}, which has no format here",
            "Choose int8, fp8 or the model's dtype",
        )
    return _DTYPES[name.lower()]
