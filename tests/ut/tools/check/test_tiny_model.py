import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, GlmMoeDsaConfig

from vllm_ascend_sfa.models import ModelSpec
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel


def weights_of(directory):
    return load_file(directory / "model.safetensors")


def layers_with_indexer(weights):
    return {int(name.split(".")[2]) for name in weights if ".indexer." in name}


@pytest.mark.parametrize(
    ("directory", "nope", "value", "indexer_heads"),
    [("deepseek_directory", 128, 128, 64), ("glm_directory", 192, 256, 32)],
)
def test_head_sizes_are_the_real_ones(request, directory, nope, value, indexer_heads):
    weights = weights_of(request.getfixturevalue(directory))
    rows = {
        "q_b_proj": 8 * (nope + 64),
        "kv_a_proj_with_mqa": 512 + 64,
        "kv_b_proj": 8 * (nope + value),
        "indexer.wq_b": indexer_heads * 128,
        "indexer.wk": 128,
        "indexer.weights_proj": indexer_heads,
    }
    assert {name: len(weights[f"model.layers.1.self_attn.{name}.weight"]) for name in rows} == rows


def test_both_16_bit_types_hold_every_weight_exactly(deepseek_directory):
    for name, weight in weights_of(deepseek_directory).items():
        for dtype in (torch.bfloat16, torch.float16):
            assert torch.equal(weight.to(dtype).float(), weight.float()), name


def test_shipping_unused_indexers_changes_no_other_weight(glm_directory, tmp_path):
    lean = weights_of(glm_directory)
    full = weights_of(TinyModel("glm_moe_dsa", ship_unused_indexers=True).write(tmp_path))
    assert layers_with_indexer(lean) == {0, 1, 3}
    assert layers_with_indexer(full) == {0, 1, 2, 3}
    assert all(torch.equal(weight, full[name]) for name, weight in lean.items())


def test_another_seed_changes_every_weight(deepseek_directory, tmp_path):
    first = weights_of(deepseek_directory)
    second = weights_of(TinyModel(num_layers=1, seed=1).write(tmp_path))
    assert not any(torch.equal(weight, first[name]) for name, weight in second.items())


def test_the_sharing_schedule_is_the_one_that_transformers_derives():
    model = TinyModel("glm_moe_dsa", num_layers=8, index_topk_freq=4, index_skip_topk_offset=3)
    derived = GlmMoeDsaConfig(num_hidden_layers=8, index_topk_freq=4, index_skip_topk_offset=3)
    assert model.config["indexer_types"] == derived.indexer_types
    assert ModelSpec.of(derived).reusing_layers == {3, 4, 5, 7}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architecture": "llama"}, "llama"),
        ({"num_layers": 0}, "num_layers"),
        ({"seed": -1}, "seed"),
        ({"index_topk_freq": 2}, "only in glm_moe_dsa"),
        ({"architecture": "glm_moe_dsa", "index_skip_topk_offset": 0}, "index_skip_topk_offset"),
    ],
)
def test_impossible_recipes_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        TinyModel(**fields)


def test_the_tokenizer_covers_the_vocabulary_and_any_text(glm_directory):
    tokenizer = AutoTokenizer.from_pretrained(glm_directory)
    assert len(tokenizer) == len(weights_of(glm_directory)["lm_head.weight"])
    text = '{"the": [1, "昇腾 é \x00"]} ,\n'
    chat = tokenizer.apply_chat_template([{"role": "user", "content": text}])["input_ids"]
    assert chat[0] == tokenizer.bos_token_id
    assert tokenizer.decode(chat, skip_special_tokens=True) == text
