"""Seeded random tensors, sized so that faults show in the logprobs and rounding does not."""

import zlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# With random weights a draft cannot know what the target's layers add to the embedding. At this
# size of the embedding it is right about half the time.
_MTP_EMBEDDING_STD = 2.0
_MTP_DENSE_GAIN = 0.25


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    std: float
    mean: float = 0.0


def random_weights(
    config: dict[str, Any], indexer_layers: Collection[int], seed: int
) -> dict[str, Tensor]:
    """Every tensor of the target and the draft, but for the draft's head and embedding."""
    weights = {}
    for name, shape, std, mean in _tensors(config, indexer_layers):
        # A stream per name keeps each tensor independent of which others exist.
        generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
        values = torch.from_numpy(generator.standard_normal(shape, dtype=np.float32))
        rounded = round_to_16_bits(values * std + mean)
        weights[name] = rounded.float() if name.endswith("correction_bias") else rounded
    if config["num_nextn_predict_layers"]:
        draft = f"model.layers.{config['num_hidden_layers']}"
        # The embedding passes through at its size in the target, and meets a similar final norm.
        join, norm = f"{draft}.eh_proj.weight", f"{draft}.shared_head.norm.weight"
        weights[join].diagonal().add_(_MTP_EMBEDDING_STD / weights[f"{draft}.enorm.weight"])
        weights[norm] *= weights["model.norm.weight"]
        weights |= {name: round_to_16_bits(weights[name]) for name in (join, norm)}
    return weights


def round_to_16_bits(values: Tensor) -> Tensor:
    """Through both 16-bit types, so that every engine dtype loads the same values."""
    return values.half().bfloat16()


def _tensors(config: dict[str, Any], indexer_layers: Collection[int]) -> Iterator[_Tensor]:
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    drafts = config["num_nextn_predict_layers"]
    embedding_std, dense_gain = (_MTP_EMBEDDING_STD, _MTP_DENSE_GAIN) if drafts else (1, 1)
    yield _Tensor("model.embed_tokens.weight", (vocabulary, hidden), embedding_std)
    for layer in range(config["num_hidden_layers"] + drafts):
        prefix = f"model.layers.{layer}"
        is_draft = layer == config["num_hidden_layers"]
        if is_draft:
            yield from _draft_ends(prefix, hidden)
        yield _norm(f"{prefix}.input_layernorm", hidden)
        yield from _attention(f"{prefix}.self_attn", config)
        if is_draft or layer in indexer_layers:
            yield from _indexer(f"{prefix}.self_attn.indexer", config)
        yield _norm(f"{prefix}.post_attention_layernorm", hidden)
        if layer < config["first_k_dense_replace"]:
            yield from _mlp(f"{prefix}.mlp", hidden, config["intermediate_size"], dense_gain)
        else:
            yield from _moe(f"{prefix}.mlp", config, dense_gain)
    yield _norm("model.norm", hidden)
    yield _linear("lm_head", hidden, vocabulary, gain=2.0)


def _linear(name: str, inputs: int, outputs: int, gain: float = 1.0) -> _Tensor:
    """A projection that turns values of unit variance into values of deviation `gain`."""
    return _Tensor(f"{name}.weight", (outputs, inputs), std=gain * inputs**-0.5)


def _norm(name: str, width: int) -> _Tensor:
    return _Tensor(f"{name}.weight", (width,), std=0.2, mean=1.0)


def _attention(prefix: str, config: dict[str, Any]) -> Iterator[_Tensor]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    # Attention logits get a deviation near 1.5 (YaRN multiplies them by 1.87). Flatter attention
    # would hide a RoPE fault, and sharper attention would amplify rounding from layer to layer.
    query_gain = 0.75 if "rope_scaling" in config else 1.4
    yield _linear(f"{prefix}.q_a_proj", hidden, q_rank)
    yield _norm(f"{prefix}.q_a_layernorm", q_rank)
    yield _linear(f"{prefix}.q_b_proj", q_rank, heads * (nope + rope), gain=query_gain)
    yield _linear(f"{prefix}.kv_a_proj_with_mqa", hidden, kv_rank + rope)
    yield _norm(f"{prefix}.kv_a_layernorm", kv_rank)
    yield _linear(f"{prefix}.kv_b_proj", kv_rank, heads * (nope + value))
    # A key swapped by rounding must not move the next layer's scores enough to swap many more.
    yield _linear(f"{prefix}.o_proj", heads * value, hidden, gain=0.4)


def _indexer(prefix: str, config: dict[str, Any]) -> Iterator[_Tensor]:
    hidden, heads, width = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    yield _linear(f"{prefix}.wq_b", config["q_lora_rank"], heads * width)
    yield _linear(f"{prefix}.wk", hidden, width)
    yield _norm(f"{prefix}.k_norm", width)
    yield _Tensor(f"{prefix}.k_norm.bias", (width,), std=0.2)
    yield _linear(f"{prefix}.weights_proj", hidden, heads)


def _mlp(prefix: str, hidden: int, width: int, gain: float = 1.0) -> Iterator[_Tensor]:
    yield _linear(f"{prefix}.gate_proj", hidden, width)
    yield _linear(f"{prefix}.up_proj", hidden, width)
    yield _linear(f"{prefix}.down_proj", width, hidden, gain)


def _moe(prefix: str, config: dict[str, Any], dense_gain: float) -> Iterator[_Tensor]:
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    experts = config["n_routed_experts"]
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
