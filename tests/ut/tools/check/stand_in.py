"""transformers in the place of an engine, correct or with a planted fault."""

import torch

from vllm_ascend_sfa.tools.comparison.recording import Recording
from vllm_ascend_sfa.tools.reference.logprobs import Reference


def record_logprobs(tokens, logprobs, first_position=0):
    """What an engine with these logprobs would report for `tokens`, 16 of them sampled."""
    values, ids = logprobs.topk(5)
    rows = {
        position: dict(zip(ids[position].tolist(), values[position].tolist(), strict=True))
        for position in range(first_position, len(tokens) - 1)
    }
    return Recording(tokens, max(len(tokens) - 16, 1), rows, greedy=False)


def record_run(engine, tokens):
    return record_logprobs(tokens, engine.run(tokens[:-1]).logprobs)


@torch.no_grad()
def equivalent_engine(directory, precision):
    """The same function as the reference, with rounding errors of its own in attention."""
    engine = Reference(directory, precision)
    generator = torch.Generator().manual_seed(0)
    body = engine.model.model
    # RoPE depends only on distances.
    body.rotary_emb.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {"position_ids": kwargs["position_ids"] + 5}),
        with_kwargs=True,
    )
    for layer in body.layers:
        attention = layer.self_attn
        # Other latent values share an int8 scale.
        order = torch.randperm(512, generator=generator)
        attention.kv_a_proj_with_mqa.weight[:512] = attention.kv_a_proj_with_mqa.weight[order]
        attention.kv_a_layernorm.weight[:] = attention.kv_a_layernorm.weight[order]
        attention.kv_b_proj.weight[:] = attention.kv_b_proj.weight[:, order]
        if attention.indexer is not None:
            # The Hadamard transform sees other values, and scores stay as they are.
            signs = torch.ones(128)
            signs[64:] = torch.randint(2, (64,), generator=generator) * 2 - 1
            attention.indexer.wq_b.weight.view(-1, 128, 128).mul_(signs[:, None])
            attention.indexer.k_norm.weight.mul_(signs)
            attention.indexer.k_norm.bias.mul_(signs)
    return engine


def indexers(engine):
    found = (layer.self_attn.indexer for layer in engine.model.model.layers)
    return [indexer for indexer in found if indexer is not None]


def drop_every_other_key(engine):
    """An indexer cache that was written through DCP-local slots."""

    def drop(_module, _inputs, keys):
        keys[:, 1::2] = 0

    for indexer in indexers(engine):
        indexer.k_norm.register_forward_hook(drop)


def select_wrongly_in_last_layer(engine):
    indexers(engine)[-1].wk.register_forward_hook(lambda _module, _inputs, keys: keys.roll(1, 1))


@torch.no_grad()
def swap_indexer_rope_pairing(engine):
    """Reordering the rotated values of queries and keys alike equals pairing them differently."""
    order = torch.cat([torch.arange(0, 64, 2), torch.arange(1, 64, 2), torch.arange(64, 128)])
    for indexer in indexers(engine):
        queries = indexer.wq_b.weight.view(-1, 128, 128)
        queries[:] = queries[:, order]
        for weight in (indexer.wk.weight, indexer.k_norm.weight, indexer.k_norm.bias):
            weight[:] = weight[order]


def omit_yarn_frequencies(engine):
    engine.model.model.rotary_emb.inv_freq = 10000.0 ** (-torch.arange(0, 64, 2) / 64)


def omit_yarn_softmax_scale(engine):
    for layer in engine.model.model.layers:
        layer.self_attn.scaling = layer.self_attn.qk_head_dim**-0.5
