"""Every tensor that a checkpoint must hold, from config.json and the checkpoint's description."""

from collections.abc import Collection, Iterable, Iterator
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

from vllm_ascend_sfa.cache.formats import FP8
from vllm_ascend_sfa.checkpoint.checkpoint import DESCRIPTION_FILE, Checkpoint, Fp8Blocks
from vllm_ascend_sfa.checkpoint.schemes import (
    EXPERT_OPERATORS,
    FLOATS,
    LINEAR_OPERATORS,
    Scheme,
    Stored,
    stored_tensors,
)
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.models import ModelSpec

ROTATION = "rot.weight"


class _Role(Enum):
    LINEAR = (Scheme.FLOAT, *LINEAR_OPERATORS)
    EXPERT = tuple(EXPERT_OPERATORS)
    # Absorbed into attention, or fused with a float matrix. An FP8 one is widened as it loads.
    WIDENED = (Scheme.FLOAT, Scheme.FP8)
    FLOAT = (Scheme.FLOAT,)


class _Entry(NamedTuple):
    module: str
    shape: tuple[int, ...]
    role: _Role = _Role.FLOAT
    fused_as: str | None = None  # the name of vLLM's layer, if other matrices share it
    tensor: str = "weight"
    required: bool = True


class Manifest:
    """The target model's tensors, or with `draft` those of its MTP layer.

    tensors: by name.
    schemes: the scheme of each linear layer and each stack of experts, by vLLM's prefix.
    quantised: for each matrix that stays quantised, the last parts of its tensors' names.
    operators: those that multiply by these weights.
    """

    def __init__(self, config: Any, checkpoint: Checkpoint, draft: bool = False) -> None:
        self.tensors: dict[str, Stored] = {}
        self.schemes: dict[str, Scheme] = {}
        self.quantised: dict[str, tuple[str, ...]] = {}
        self.operators: set[str] = set()
        for entry in _draft(config, checkpoint) if draft else _target(config):
            if entry.role in (_Role.LINEAR, _Role.EXPERT):
                stored = self._add_matrix(entry, checkpoint.scheme(entry.module))
            else:
                stored = _float_tensors(entry, checkpoint)
            for name, each in stored.items():
                self.tensors[f"{entry.module}.{name}"] = each

    def _add_matrix(self, entry: _Entry, name: str) -> dict[str, Stored]:
        scheme = _known(entry.module, name, entry.role.value)
        layer = entry.fused_as or entry.module
        if (other := self.schemes.setdefault(layer, scheme)) != scheme:
            raise ConfigurationError(
                f"{entry.module}.weight",
                f"it is {scheme}, but runs in one product with the {other} matrices of {layer}",
                "Use a checkpoint that quantises them alike",
            )
        operators = EXPERT_OPERATORS if entry.role == _Role.EXPERT else LINEAR_OPERATORS
        if scheme in operators:
            self.operators.add(operators[scheme])
        stored = _stored(scheme, *entry.shape, entry.module.endswith("down_proj"))
        if scheme != Scheme.FLOAT:
            self.quantised[entry.module] = tuple(part for part in stored if stored[part].required)
        return stored


_stored = cache(stored_tensors)


def _known(module: str, name: str, schemes: Collection[Scheme]) -> Scheme:
    # Only a real FP8 checkpoint gives the member itself, and no description may spell it.
    if name not in schemes or (name == Scheme.FP8 and name is not Scheme.FP8):
        raise ConfigurationError(
            f"{module}.weight in {DESCRIPTION_FILE}",
            f"vllm-ascend-sfa does not support the scheme {name} for this tensor",
            f"Use a checkpoint in which it is {' or '.join(s for s in schemes if s != Scheme.FP8)}",
        )
    return Scheme(name)


def _float_tensors(entry: _Entry, checkpoint: Checkpoint) -> dict[str, Stored]:
    _known(entry.module, checkpoint.declared(entry.module) or Scheme.FLOAT, entry.role.value)
    if entry.role == _Role.WIDENED and isinstance(checkpoint, Fp8Blocks):
        # The releases differ in which of these they convert, and config.json does not tell.
        weight, scales = _stored(Scheme.FP8, *entry.shape, False).values()
        return {
            "weight": weight._replace(dtypes=(FP8, *FLOATS)),
            "weight_scale_inv": scales._replace(required=False),
        }
    return {entry.tensor: Stored(entry.shape, required=entry.required)}


def _target(config: Any) -> Iterator[_Entry]:
    table, reusing = (config.vocab_size, config.hidden_size), ModelSpec.of(config).reusing_layers
    yield _Entry("model.embed_tokens", table)
    for layer in range(config.num_hidden_layers):
        yield from _decoder_layer(config, layer, has_indexer=layer not in reusing)
    yield _Entry("model.norm", (config.hidden_size,))
    yield _Entry("lm_head", table)


def _draft(config: Any, checkpoint: Checkpoint) -> Iterator[_Entry]:
    hidden, prefix = config.hidden_size, f"model.layers.{config.num_hidden_layers}"
    table, head = (config.vocab_size, hidden), f"{prefix}.shared_head.head"
    yield from _decoder_layer(config, config.num_hidden_layers, has_indexer=True)
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        yield _Entry(f"{prefix}.{norm}", (hidden,))
    yield _Entry(f"{prefix}.eh_proj", (hidden, 2 * hidden), _Role.WIDENED)
    # Without its own copies, the draft takes the target's.
    yield _Entry("model.embed_tokens", table)
    yield _Entry(f"{prefix}.embed_tokens", table, required=False)
    yield _Entry(head, table, required=checkpoint.declared(head) is not None)
    yield _Entry("rot", (hidden, hidden), required=checkpoint.has_rotation)


def _decoder_layer(config: Any, layer: int, has_indexer: bool) -> Iterator[_Entry]:
    prefix, hidden = f"model.layers.{layer}", config.hidden_size
    yield _Entry(f"{prefix}.input_layernorm", (hidden,))
    yield from _attention(f"{prefix}.self_attn", config)
    if has_indexer:
        yield from _indexer(f"{prefix}.self_attn.indexer", config)
    yield _Entry(f"{prefix}.post_attention_layernorm", (hidden,))
    if layer < config.first_k_dense_replace or layer % getattr(config, "moe_layer_freq", 1):
        yield from _mlp(f"{prefix}.mlp", hidden, config.intermediate_size)
    else:
        yield from _moe(f"{prefix}.mlp", config)


def _attention(prefix: str, config: Any) -> Iterable[_Entry]:
    hidden, heads = config.hidden_size, config.num_attention_heads
    q_rank, kv_rank, fused = config.q_lora_rank, config.kv_lora_rank, f"{prefix}.fused_qkv_a_proj"
    nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    return (
        _Entry(f"{prefix}.q_a_proj", (q_rank, hidden), _Role.LINEAR, fused),
        _Entry(f"{prefix}.kv_a_proj_with_mqa", (kv_rank + rope, hidden), _Role.LINEAR, fused),
        _Entry(f"{prefix}.q_a_layernorm", (q_rank,)),
        _Entry(f"{prefix}.kv_a_layernorm", (kv_rank,)),
        _Entry(f"{prefix}.q_b_proj", (heads * (nope + rope), q_rank), _Role.LINEAR),
        _Entry(f"{prefix}.kv_b_proj", (heads * (nope + value), kv_rank), _Role.WIDENED),
        _Entry(f"{prefix}.o_proj", (hidden, heads * value), _Role.LINEAR),
    )


def _indexer(prefix: str, config: Any) -> Iterable[_Entry]:
    hidden, heads, width = config.hidden_size, config.index_n_heads, config.index_head_dim
    return (
        _Entry(f"{prefix}.wq_b", (heads * width, config.q_lora_rank), _Role.LINEAR),
        _Entry(f"{prefix}.wk", (width, hidden), _Role.WIDENED),
        _Entry(f"{prefix}.weights_proj", (heads, hidden), _Role.WIDENED),
        _Entry(f"{prefix}.k_norm", (width,)),
        _Entry(f"{prefix}.k_norm", (width,), tensor="bias"),
    )


def _mlp(prefix: str, hidden: int, width: int, stack: str | None = None) -> Iterable[_Entry]:
    role, gate_up = (_Role.EXPERT, stack) if stack else (_Role.LINEAR, f"{prefix}.gate_up_proj")
    return (
        _Entry(f"{prefix}.gate_proj", (width, hidden), role, gate_up),
        _Entry(f"{prefix}.up_proj", (width, hidden), role, gate_up),
        _Entry(f"{prefix}.down_proj", (hidden, width), role, stack),
    )


def _moe(prefix: str, config: Any) -> Iterator[_Entry]:
    hidden, width = config.hidden_size, config.moe_intermediate_size
    experts = config.n_routed_experts
    yield _Entry(f"{prefix}.gate", (experts, hidden))
    yield _Entry(f"{prefix}.gate", (experts,), tensor="e_score_correction_bias")
    for expert in range(experts):
        yield from _mlp(f"{prefix}.experts.{expert}", hidden, width, stack=f"{prefix}.experts")
    if config.n_shared_experts:
        yield from _mlp(f"{prefix}.shared_experts", hidden, width * config.n_shared_experts)
