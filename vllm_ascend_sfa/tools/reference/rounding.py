"""Makes a transformers model round as an engine of lower precision must.

Written from the formats' definitions. It shares no code with the engine, whose errors it bounds.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from vllm_ascend_sfa.tools.reference.precision import Precision

_TILE = 128


class Fp32Accumulation(TorchFunctionMode):
    """Computes 16-bit matrix products in fp32 and rounds the result, as an accelerator does.

    A CPU without 16-bit instructions is otherwise a hundred times slower.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func not in (F.linear, F.scaled_dot_product_attention):
            return func(*args, **(kwargs or {}))
        widened = {name: _widen(value) for name, value in (kwargs or {}).items()}
        return func(*map(_widen, args), **widened).to(args[0].dtype)


def add_cache_rounding(model: PreTrainedModel, precision: Precision) -> None:
    """Pass whatever a quantised cache would hold, and the indexer's queries, through its format.

    The hooks come before RoPE and the engine's rounding after it. RoPE is a rotation, so the
    errors have the same size.
    """
    rope_width = model.config.qk_rope_head_dim

    def round_rope_part(row: Tensor) -> Tensor:
        rope = row[..., -rope_width:].bfloat16().to(row.dtype)
        return torch.cat([row[..., :-rope_width], rope], dim=-1)

    for index, layer in enumerate(model.model.layers):
        attention = layer.self_attn
        main_cache, indexer_cache = precision.main_cache, precision.indexer_cache_of(index)
        if index >= model.config.num_hidden_layers:
            main_cache = precision.draft_main_cache or main_cache
        if main_cache != "float":
            _map_output(attention.kv_a_layernorm, _ROUNDINGS[main_cache])
            _map_output(attention.kv_a_proj_with_mqa, round_rope_part)
        if indexer_cache != "float" and attention.indexer is not None:
            rounding = partial(round_rotated, rounding=_ROUNDINGS[indexer_cache])
            _map_output(attention.indexer.wq_b, rounding)
            _map_output(attention.indexer.k_norm, rounding)
            if indexer_cache == "fp8":
                _map_output(attention.indexer.weights_proj, lambda w: w.bfloat16().to(w.dtype))


def round_to_int8(values: Tensor) -> Tensor:
    """Quantise each tile of 128 values to int8 by its largest magnitude, and read it back."""
    return _round_tiles(values, 127, torch.round)


def round_to_fp8(values: Tensor) -> Tensor:
    """As `round_to_int8`, with e4m3 values."""
    return _round_tiles(values, 448, lambda scaled: scaled.to(torch.float8_e4m3fn).float())


_ROUNDINGS = {"int8": round_to_int8, "fp8": round_to_fp8}


def _round_tiles(values: Tensor, largest: int, rounding: Callable[[Tensor], Tensor]) -> Tensor:
    tiles = values.float().unflatten(-1, (-1, _TILE))
    scales = tiles.abs().amax(-1, keepdim=True) / largest
    scales = scales.clamp_min(torch.finfo(torch.float32).tiny)
    return (rounding(tiles / scales) * scales).flatten(-2).to(values.dtype)


def round_rotated(values: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
    """Rotate each tile of 128 values, round it to bf16, apply `rounding`, and rotate it back."""
    rotated = (values.float().unflatten(-1, (-1, _TILE)) @ _hadamard()).bfloat16().float()
    return (rounding(rotated) @ _hadamard()).flatten(-2).to(values.dtype)


@cache
def _hadamard() -> Tensor:
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(_TILE)] for i in range(_TILE)]
    return torch.tensor(signs) * _TILE**-0.5


def _map_output(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    module.register_forward_hook(lambda _module, _inputs, output: function(output))


def _widen(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
