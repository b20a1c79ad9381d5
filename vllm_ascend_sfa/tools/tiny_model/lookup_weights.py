"""Constructed weights for the task of `lookup.py`.

Layer 0 copies into each token the number of the token before it, which it finds by RoPE alone.
After that, the second token of a link holds both its ends. Layer 2 and the MTP layer find the link
that starts at the current number and copy its other end, which the head reads out. Each of these
steps sees only what its indexer selects. All other tensors stay random, and add a little noise.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend_sfa.models import ModelSpec
from vllm_ascend_sfa.tools.tiny_model.random_weights import random_weights, round_to_16_bits

Weights = dict[str, Tensor]

# In GLM this layer has no indexer, and depends on the top-k of the layer before.
_LOOKUP_LAYER = 2

# A number is written in a Reed-Solomon code of one-hot symbols. Two numbers share at most two.
_SYMBOLS, _ALPHABET = 5, 11
_CODE = _SYMBOLS * _ALPHABET

# The places of features in the residual stream, and in every latent that has them.
_ONE = 0
_IS_TARGET = 1  # 1 in the second token of a link, and -1 elsewhere
_OWN, _PREVIOUS, _FOUND = (slice(2 + i * _CODE, 2 + (i + 1) * _CODE) for i in range(3))

# Features are this large in the residual stream, where the random layers add less than 1.
_AMPLITUDE = 64.0
# Lifts a link above a token that merely follows the number, by as much as above any other link.
_TARGET_BONUS = 1.5
_LOGITS_PER_SYMBOL = 5.0
# The fastest rotations tell neighbours apart, and the slower ones rule out distant tokens.
_POSITION_FREQUENCIES = 16
_LOGITS_PER_FREQUENCY = 16.0


def lookup_weights(model: ModelSpec, numbers: range) -> Weights:
    """The vocabulary must end with `numbers` twice: as the sources of links, then as targets."""
    hidden, draft = model.hidden_size, model.num_layers
    selecting_layer = model.topk_source(_LOOKUP_LAYER)
    if model.num_layers <= _LOOKUP_LAYER or selecting_layer == 0:
        raise ValueError("the lookup task needs three layers, and an indexer in layer 1 or 2")
    parts = [
        ("", _embedding_and_head(model, numbers)),
        ("model.layers.0.", _inputs(model, codes=1)),
        ("model.layers.0.self_attn.", _copy_previous(model)),
        ("model.layers.0.self_attn.indexer.", _select_recent(model)),
        (f"model.layers.{draft}.", _draft_ends(hidden)),
    ]
    for selects, attends in ((selecting_layer, _LOOKUP_LAYER), (draft, draft)):
        parts += [
            (f"model.layers.{selects}.", _inputs(model, codes=2)),
            (f"model.layers.{selects}.self_attn.indexer.", _select_link(model)),
            (f"model.layers.{attends}.", _inputs(model, codes=2)),
            (f"model.layers.{attends}.self_attn.", _follow_link(model)),
        ]
    return random_weights(model, seed=0) | {
        prefix + name: round_to_16_bits(tensor)
        for prefix, part in parts
        for name, tensor in part.items()
    }


def _embedding_and_head(model: ModelSpec, numbers: range) -> Weights:
    vocabulary, hidden = model.vocab_size, model.hidden_size
    targets = slice(vocabulary - len(numbers), None)
    # Text counts as the number 0, so that every token has the same norm.
    codes = _encode(torch.tensor([0] * (vocabulary - 2 * len(numbers)) + [*numbers, *numbers]))
    embedding, head = torch.zeros(2, vocabulary, hidden)
    embedding[:, _ONE], embedding[:, _IS_TARGET], embedding[:, _OWN] = 1, -1, codes
    embedding[targets, _IS_TARGET] = 1
    head[targets, _FOUND] = _LOGITS_PER_SYMBOL * codes[targets]
    return {
        "model.embed_tokens.weight": _AMPLITUDE * embedding,
        "model.norm.weight": _unit_norm(hidden, codes=3),
        "lm_head.weight": head,
    }


def _encode(numbers: Tensor) -> Tensor:
    """The values of the polynomial whose coefficients are a number's three digits."""
    points, number = torch.arange(_SYMBOLS), numbers[:, None]
    symbols = number // 100 * points**2 + number // 10 % 10 * points + number % 10
    return F.one_hot(symbols % _ALPHABET, _ALPHABET).flatten(1).float()


def _unit_norm(width: int, codes: int) -> Tensor:
    """The RMSNorm weight that gives size 1 to the features of a vector with so many numbers."""
    return torch.full((width,), math.sqrt((2 + codes * _SYMBOLS) / width))


def _inputs(model: ModelSpec, codes: int) -> Weights:
    """Passes the features on to both latents, and gives every key the same vector to rotate."""
    hidden, q_rank, kv_rank = model.hidden_size, model.query_rank, model.latent_width
    rope = torch.zeros(model.rope_width, hidden)
    rope[0::2, _ONE] = 1
    return {
        "input_layernorm.weight": _unit_norm(hidden, codes),
        "self_attn.q_a_proj.weight": torch.eye(q_rank, hidden),
        "self_attn.q_a_layernorm.weight": _unit_norm(q_rank, codes),
        "self_attn.kv_a_proj_with_mqa.weight": torch.cat([torch.eye(kv_rank, hidden), rope]),
        "self_attn.kv_a_layernorm.weight": _unit_norm(kv_rank, codes),
    }


def _copy_previous(model: ModelSpec) -> Weights:
    nope, rope = model.key_width, model.rope_width
    # The query starts one step behind. YaRN changes only rotations too slow for that to matter.
    step = model.rope_theta ** (-2 * torch.arange(_POSITION_FREQUENCIES) / rope)
    behind = torch.stack([step.cos(), -step.sin()], 1).flatten()
    query = torch.zeros(nope + rope, model.query_rank)
    query[nope : nope + len(behind), _ONE] = _LOGITS_PER_FREQUENCY * behind
    return _attention(model, query, torch.zeros(nope, model.latent_width), _PREVIOUS)


def _follow_link(model: ModelSpec) -> Weights:
    nope, rope = model.key_width, model.rope_width
    query = _LOGITS_PER_SYMBOL * _link_query(nope + rope, model.query_rank)
    return _attention(model, query, _link_key(nope, model.latent_width), _FOUND)


def _link_query(width: int, inputs: int) -> Tensor:
    query = torch.zeros(width, inputs)
    query[_OWN, _OWN] = torch.eye(_CODE)
    query[_IS_TARGET, _ONE] = _TARGET_BONUS
    return query


def _link_key(width: int, inputs: int) -> Tensor:
    key = torch.zeros(width, inputs)
    key[_OWN, _PREVIOUS] = torch.eye(_CODE)
    key[_IS_TARGET, _IS_TARGET] = 1
    return key


def _attention(model: ModelSpec, query: Tensor, key: Tensor, into: slice) -> Weights:
    """All heads attend alike, and each copies its share of the number that it finds."""
    heads, width = model.heads, model.value_width
    value = torch.eye(width, model.latent_width)
    output = torch.zeros(model.hidden_size, heads, width)
    places = torch.arange(_CODE)
    output[into.start + places, places % heads, _OWN.start + places] = _AMPLITUDE
    return {
        "q_b_proj.weight": math.sqrt(len(query)) * query.repeat(heads, 1),
        "kv_b_proj.weight": torch.cat([key, value]).repeat(heads, 1),
        "o_proj.weight": output.flatten(1),
    }


def _select_recent(model: ModelSpec) -> Weights:
    """A vector agrees best with its own rotation where the angle is smallest."""
    width = model.indexer_width
    rotated = (torch.arange(width) < model.rope_width).float()
    query = torch.zeros(width, model.query_rank)
    query[:, _ONE] = rotated
    return _indexer(model, query) | {"k_norm.weight": torch.zeros(width), "k_norm.bias": rotated}


def _select_link(model: ModelSpec) -> Weights:
    width, rope = model.indexer_width, model.rope_width
    # The first values of an indexer vector are rotated, so the features go after them.
    query = _link_query(width, model.query_rank).roll(rope, 0)
    return _indexer(model, query) | {
        "wk.weight": _link_key(width, model.hidden_size).roll(rope, 0),
        "k_norm.weight": torch.ones(width),
        "k_norm.bias": torch.zeros(width),
    }


def _indexer(model: ModelSpec, query: Tensor) -> Weights:
    heads = model.indexer_heads
    head_weights = torch.zeros(heads, model.hidden_size)
    head_weights[:, _ONE] = 1
    return {"wq_b.weight": query.repeat(heads, 1), "weights_proj.weight": head_weights}


def _draft_ends(hidden: int) -> Weights:
    """The draft is given a token and the state of the one before, so it needs no layer 0."""
    from_state = torch.zeros(hidden, hidden)
    from_state[_PREVIOUS, _OWN] = torch.eye(_CODE)
    return {
        "enorm.weight": _unit_norm(hidden, codes=1),
        "hnorm.weight": _unit_norm(hidden, codes=3),
        "eh_proj.weight": _AMPLITUDE * torch.cat([torch.eye(hidden), from_state], 1),
        "shared_head.norm.weight": _unit_norm(hidden, codes=3),
    }
