"""A spec says what vLLM's model class builds, and what the user's flags ask for."""

import json
from pathlib import Path

import pytest
from transformers import AutoConfig
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MoE

from tests.ut.settings.refusal import refused
from vllm_ascend_sfa.layers import register_layers
from vllm_ascend_sfa.models import ModelSpec, families
from vllm_ascend_sfa.settings.layers import layer_spec, layer_specs
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel

MTP = {"method": "mtp", "num_speculative_tokens": 1}
PUBLISHED = Path(__file__).parents[3] / "examples/configs"


@pytest.mark.parametrize("family", families())
@pytest.mark.usefixtures("one_rank")
def test_specs_describe_the_layers_that_vllm_builds(make_config, checkpoint, family):
    config = make_config(checkpoint(family))
    register_layers()
    with set_current_vllm_config(config):
        layers = initialize_model(config).model.layers
    for spec, layer in zip(layer_specs(config), layers, strict=True):
        model, attention = spec.model, layer.self_attn
        assert model.has_experts(spec.index) == isinstance(layer.mlp, DeepseekV2MoE)
        assert spec.has_indexer == (attention.indexer is not None)
        assert attention.q_b_proj.weight.shape == (
            model.heads * (model.key_width + model.rope_width),
            model.query_rank,
        )
        assert attention.o_proj.weight.shape == (model.hidden_size, model.heads * model.value_width)
        if spec.has_indexer:
            assert model.indexer_heads == attention.indexer.n_head
            assert model.indexer_rope_interleaved != attention.indexer_rope_emb.is_neox_style


def test_a_layer_takes_its_top_k_from_the_last_indexer_of_the_published_schedule():
    published = AutoConfig.from_pretrained(PUBLISHED / "glm-5.2")
    model, source = ModelSpec.of(published), None
    assert "shared" in published.indexer_types
    for layer, kind in enumerate([*published.indexer_types, "full"]):  # the draft has its own
        source = layer if kind == "full" else source
        assert model.topk_source(layer) == source


def test_windows_and_formats_go_by_the_layers_number_in_the_whole_model(make_config, checkpoint):
    config = make_config(
        checkpoint(mtp=True),
        dtype="bfloat16",
        attention_config={"indexer_kv_dtype": "int8"},
        additional_config={"max_attention_window": [256, 0, 0], "indexer_kv_dtype_layers": [1, 3]},
        speculative_config=MTP | {"kv_cache_dtype": "int8"},
    )
    specs = layer_specs(config)
    assert [(s.is_draft, s.window, s.main_format.name, s.indexer_format.name) for s in specs] == [
        (False, 256, "bfloat16", "bfloat16"),
        (False, None, "bfloat16", "int8"),
        (False, None, "bfloat16", "bfloat16"),
        (True, 256, "int8", "int8"),
    ]
    # vLLM builds the draft under a copy of the configuration.
    assert layer_spec(config.speculative_config.apply_draft_overrides(config), 3) == specs[3]


def test_a_draft_from_another_folder_has_that_folders_widths(make_config, checkpoint, tmp_path):
    saved = TinyModel(mtp=True).config | {"v_head_dim": 64, "indexer_rope_interleave": True}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    config = make_config(checkpoint(mtp=True), speculative_config=MTP | {"model": str(tmp_path)})
    *_, last, draft = (spec.model for spec in layer_specs(config))
    assert (last.value_width, last.indexer_rope_interleaved) == (128, False)
    assert (draft.value_width, draft.indexer_rope_interleaved) == (64, True)


def test_a_draft_without_an_indexer_is_refused(make_config, checkpoint, tmp_path, monkeypatch):
    # vLLM starts a process to inspect a model, unless it was registered as a class.
    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    ModelRegistry.register_model("DeepSeekMTPModel", DeepSeekMTP)
    saved = {key: value for key, value in TinyModel(mtp=True).config.items() if "index" not in key}
    saved |= {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    with refused("model in --speculative-config", "no index_n_heads", "target's family"):
        make_config(checkpoint(mtp=True), speculative_config=MTP | {"model": str(tmp_path)})
