"""Makes a transformers model round as an engine of lower precision must.

Written from the formats' definitions. It shares no code with the engine, whose errors it bounds.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vllm_ascend_sfa.accuracy.precision import Precision

_TILE = 128


class Fp32Accumulation(TorchFunctionMode):
    """Computes 16-bit matrix products in fp32 and rounds the result, as an accelerator does.

    A CPU without 16-bit instructions is otherwise a hundred times slower.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in (F.linear, F.scaled_dot_product_attention):
            return func(*args, **(kwargs or {}))
        widened = {name: _widen(value) for name, value in (kwargs or {}).items()}
        return func(*map(_widen, args), **widened).to(args[0].dtype)


def add_cache_rounding(model: Any, precision: Precision) -> None:
    """Pass whatever an int8 cache would hold, and the indexer's queries, through that format.

    The hooks come before RoPE and the engine's rounding after it. RoPE is a rotation, so the
    errors have the same size.
    """
    rope_width = model.config.qk_rope_head_dim

    def round_rope_part(row: Tensor) -> Tensor:
        rope = row[..., -rope_width:].bfloat16().to(row.dtype)
        return torch.cat([row[..., :-rope_width], rope], dim=-1)

    for layer in model.model.layers:
        attention = layer.self_attn
        if precision.int8_main_cache:
            _map_output(attention.kv_a_layernorm, round_to_int8)
            _map_output(attention.kv_a_proj_with_mqa, round_rope_part)
        if precision.int8_indexer_cache and attention.indexer is not None:
            _map_output(attention.indexer.wq_b, round_to_hadamard_int8)
            _map_output(attention.indexer.k_norm, round_to_hadamard_int8)


def round_to_int8(values: Tensor) -> Tensor:
    """Quantise each tile of 128 values to int8 by its largest magnitude, and read it back."""
    tiles = values.float().unflatten(-1, (-1, _TILE))
    scales = (tiles.abs().amax(-1, keepdim=True) / 127).clamp_min(torch.finfo(torch.float32).tiny)
    return ((tiles / scales).round() * scales).flatten(-2).to(values.dtype)


def round_to_hadamard_int8(values: Tensor) -> Tensor:
    """Rotate each tile of 128 values, round it to bf16 and then to int8, and rotate it back."""
    rotated = (values.float().unflatten(-1, (-1, _TILE)) @ _hadamard()).bfloat16().float()
    return (round_to_int8(rotated) @ _hadamard()).flatten(-2).to(values.dtype)


@cache
def _hadamard() -> Tensor:
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(_TILE)] for i in range(_TILE)]
    return torch.tensor(signs) * _TILE**-0.5


def _map_output(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    module.register_forward_hook(lambda _module, _inputs, output: function(output))


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
