"""Attention and MoE blocks, as vLLM's model class builds them, against transformers' own."""

from functools import cache

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model

from tests.checkpoints import write_checkpoint
from tests.ut.ranks import Rank, bind_poisoned_cache
from tests.ut.steps import Products, Step, randn
from vllm_ascend_sfa.cache.layer import CacheLayer
from vllm_ascend_sfa.device.cpu import CpuDevice
from vllm_ascend_sfa.layers import mla, register_layers
from vllm_ascend_sfa.ops.mla_prolog.operands import Projection
from vllm_ascend_sfa.runner.shims import replacements
from vllm_ascend_sfa.tools.reference.logprobs import load_model

pytestmark = pytest.mark.usefixtures("one_rank")

TOKENS, TABLE = 140, [[2, 1]]
GEMM = "vllm.model_executor.layers.utils.default_unquantized_gemm"


def load(config):
    register_layers()
    with set_current_vllm_config(config):
        model = get_model(vllm_config=config)
    for layer in model.modules():
        if isinstance(layer, CacheLayer):
            bind_poisoned_cache(layer, 3)
    return model.model, Rank(config, 2)


@pytest.fixture(scope="module")
def models(checkpoint, make_config):
    @cache
    def both(architecture):
        directory = checkpoint(architecture)
        reference = load_model(directory, experts_implementation="eager")
        return *load(make_config(directory)), reference.model

    return both


@pytest.mark.parametrize("architecture", ["deepseek_v32", "glm_moe_dsa"])
@torch.inference_mode()
def test_attention_blocks_over_a_chunked_prefill_and_a_decode(models, architecture):
    model, rank, reference = models(architecture)
    seen = []
    hooks = [
        layer.self_attn.register_forward_hook(
            lambda _, args, kwargs, out: seen.append((kwargs["hidden_states"][0], out[0][0])),
            with_kwargs=True,
        )
        for layer in reference.layers
    ]
    reference(inputs_embeds=randn(1, TOKENS, reference.config.hidden_size))
    for hook in hooks:
        hook.remove()

    for start, end in [(0, 100), (100, TOKENS - 1), (TOKENS - 1, TOKENS)]:
        with rank.running(Step([(end - start, end)], TABLE)):
            for layer, (hidden, expected) in zip(model.layers, seen, strict=True):
                out = layer.self_attn(torch.arange(start, end), hidden[start:end], None)
                torch.testing.assert_close(out, expected[start:end], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["deepseek_v32", "glm_moe_dsa"])
@torch.inference_mode()
def test_moe_block(models, architecture):
    model, rank, reference = models(architecture)
    hidden = randn(30, reference.config.hidden_size)
    expected = reference.layers[1].mlp(hidden[None])[0]
    with rank.running(Step([(30, 30)], TABLE)):
        torch.testing.assert_close(model.layers[1].mlp(hidden), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@torch.inference_mode()
def test_a_16_bit_model_reaches_no_16_bit_product(make_config, checkpoint, monkeypatch, dtype):
    monkeypatch.setattr(GEMM, replacements(CpuDevice())[GEMM])
    int8 = {"kv_cache_dtype": "int8", "attention_config": {"indexer_kv_dtype": "int8"}}
    model, rank = load(make_config(checkpoint(num_layers=2, mtp=True), dtype=dtype, **int8))
    with rank.running(Step([(100, 100)], TABLE)), Products() as products:
        hidden = model(torch.arange(100), torch.arange(100), None)
    assert products.dtypes == {torch.float32}
    assert hidden.dtype == getattr(torch, dtype) and hidden.isfinite().all()


@pytest.mark.parametrize("architecture", ["deepseek_v32", "glm_moe_dsa"])
def test_a_saved_state_has_the_up_projections_in_the_checkpoints_order(models, architecture):
    model, _, reference = models(architecture)
    name = "layers.0.self_attn.kv_b_proj.weight"
    assert torch.equal(model.state_dict()[name], reference.state_dict()[name])


@pytest.mark.parametrize("recipe", ["glm5-w8a8", "glm5-w4a8"], ids=["static", "dynamic"])
@torch.inference_mode()
def test_norms_round_their_results_as_the_projections_after_them_would(
    make_config, checkpoint, tmp_path, monkeypatch, recipe
):
    written = write_checkpoint(checkpoint("glm_moe_dsa", num_layers=2), tmp_path, recipe)
    model, rank = load(make_config(written.directory))
    norm, block = model.layers[0].input_layernorm, model.layers[0].self_attn
    norm.round_for(block.fused_qkv_a_proj)
    normed, _ = norm(*randn(2, TOKENS, 192))

    def attend(x):
        with rank.running(Step([(TOKENS, TOKENS)], TABLE)):
            return block(torch.arange(TOKENS), x, None)

    shared = attend(normed)
    monkeypatch.setattr(mla, "projection_of", lambda linear: Projection(lambda x: linear(x)[0]))
    assert normed.rounded is not None and torch.equal(shared, attend(normed.floats))
