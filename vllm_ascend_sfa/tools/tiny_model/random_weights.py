"""Seeded random tensors, sized so that faults show in the logprobs and rounding does not."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_ascend_sfa.models import ModelSpec

# With random weights a draft cannot know what the target's layers add to the embedding. At this
# size of the embedding it is right about half the time.
_MTP_EMBEDDING_STD = 2.0
_MTP_DENSE_GAIN = 0.25


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    std: float
    mean: float = 0.0


def random_weights(model: ModelSpec, seed: int, unused_indexers: bool = False) -> dict[str, Tensor]:
    """Every tensor of the target and the draft, but for the draft's head and embedding."""
    weights = {}
    for name, shape, std, mean in _tensors(model, unused_indexers):
        # A stream per name keeps each tensor independent of which others exist.
        generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
        values = torch.from_numpy(generator.standard_normal(shape, dtype=np.float32))
        rounded = round_to_16_bits(values * std + mean)
        weights[name] = rounded.float() if name.endswith("correction_bias") else rounded
    if model.num_draft_layers:
        draft = f"model.layers.{model.num_layers}"
        # The embedding passes through at its size in the target, and meets a similar final norm.
        join, norm = f"{draft}.eh_proj.weight", f"{draft}.shared_head.norm.weight"
        weights[join].diagonal().add_(_MTP_EMBEDDING_STD / weights[f"{draft}.enorm.weight"])
        weights[norm] *= weights["model.norm.weight"]
        weights |= {name: round_to_16_bits(weights[name]) for name in (join, norm)}
    return weights


def round_to_16_bits(values: Tensor) -> Tensor:
    """Through both 16-bit types, so that every engine dtype loads the same values."""
    return values.half().bfloat16()


def _tensors(model: ModelSpec, unused_indexers: bool) -> Iterator[_Tensor]:
    hidden, vocabulary = model.hidden_size, model.vocab_size
    drafts = model.num_draft_layers
    embedding_std, dense_gain = (_MTP_EMBEDDING_STD, _MTP_DENSE_GAIN) if drafts else (1, 1)
    yield _Tensor("model.embed_tokens.weight", (vocabulary, hidden), embedding_std)
    for layer in range(model.num_layers + drafts):
        prefix = f"model.layers.{layer}"
        if layer == model.num_layers:
            yield from _draft_ends(prefix, hidden)
        yield _norm(f"{prefix}.input_layernorm", hidden)
        yield from _attention(f"{prefix}.self_attn", model)
        if unused_indexers or model.has_indexer(layer):
            yield from _indexer(f"{prefix}.self_attn.indexer", model)
        yield _norm(f"{prefix}.post_attention_layernorm", hidden)
        if model.has_experts(layer):
            yield from _moe(f"{prefix}.mlp", model, dense_gain)
        else:
            yield from _mlp(f"{prefix}.mlp", hidden, model.dense_width, dense_gain)
    yield _norm("model.norm", hidden)
    yield _linear("lm_head", hidden, vocabulary, gain=2.0)


def _linear(name: str, inputs: int, outputs: int, gain: float = 1.0) -> _Tensor:
    """A projection that turns values of unit variance into values of deviation `gain`."""
    return _Tensor(f"{name}.weight", (outputs, inputs), std=gain * inputs**-0.5)


def _norm(name: str, width: int) -> _Tensor:
    return _Tensor(f"{name}.weight", (width,), std=0.2, mean=1.0)


def _attention(prefix: str, model: ModelSpec) -> Iterator[_Tensor]:
    hidden, heads = model.hidden_size, model.heads
    q_rank, kv_rank = model.query_rank, model.latent_width
    nope, rope, value = model.key_width, model.rope_width, model.value_width
    # Attention logits get a deviation near 1.5 (YaRN multiplies them by 1.87). Flatter attention
    # would hide a RoPE fault, and sharper attention would amplify rounding from layer to layer.
    query_gain = 0.75 if model.has_yarn else 1.4
    yield _linear(f"{prefix}.q_a_proj", hidden, q_rank)
    yield _norm(f"{prefix}.q_a_layernorm", q_rank)
    yield _linear(f"{prefix}.q_b_proj", q_rank, heads * (nope + rope), gain=query_gain)
    yield _linear(f"{prefix}.kv_a_proj_with_mqa", hidden, kv_rank + rope)
    yield _norm(f"{prefix}.kv_a_layernorm", kv_rank)
    yield _linear(f"{prefix}.kv_b_proj", kv_rank, heads * (nope + value))
    # A key swapped by rounding must not move the next layer's scores enough to swap many more.
    yield _linear(f"{prefix}.o_proj", heads * value, hidden, gain=0.4)


def _indexer(prefix: str, model: ModelSpec) -> Iterator[_Tensor]:
    hidden, heads, width = model.hidden_size, model.indexer_heads, model.indexer_width
    yield _linear(f"{prefix}.wq_b", model.query_rank, heads * width)
    yield _linear(f"{prefix}.wk", hidden, width)
    yield _norm(f"{prefix}.k_norm", width)
    yield _Tensor(f"{prefix}.k_norm.bias", (width,), std=0.2)
    yield _linear(f"{prefix}.weights_proj", hidden, heads)


def _mlp(prefix: str, hidden: int, width: int, gain: float = 1.0) -> Iterator[_Tensor]:
    yield _linear(f"{prefix}.gate_proj", hidden, width)
    yield _linear(f"{prefix}.up_proj", hidden, width)
    yield _linear(f"{prefix}.down_proj", width, hidden, gain)


def _moe(prefix: str, model: ModelSpec, dense_gain: float) -> Iterator[_Tensor]:
    hidden, width = model.hidden_size, model.expert_width
    experts = model.num_experts
    yield _linear(f"{prefix}.gate", hidden, experts)
    yield _Tensor(f"{prefix}.gate.e_score_correction_bias", (experts,), std=0.1)
    # Small, so that an expert swapped by rounding does not drown the errors of attention.
    for expert in range(experts):
        yield from _mlp(f"{prefix}.experts.{expert}", hidden, width, gain=0.15)
    yield from _mlp(f"{prefix}.shared_experts", hidden, width, gain=0.5 * dense_gain)


def _draft_ends(prefix: str, hidden: int) -> Iterator[_Tensor]:
    yield _norm(f"{prefix}.enorm", hidden)
    yield _norm(f"{prefix}.hnorm", hidden)
    yield _linear(f"{prefix}.eh_proj", 2 * hidden, hidden, gain=0.15)
    yield _Tensor(f"{prefix}.shared_head.norm.weight", (hidden,), std=0.05, mean=1.0)
