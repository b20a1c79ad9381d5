import json

import pytest
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM

from tests.ut.settings.refusal import refused
from vllm_ascend_sfa.layers import register_layers
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel

GLM = "glm_moe_dsa"
SCHEDULE_KEYS = ("index_topk_freq", "index_skip_topk_offset", "indexer_types")


def types(marks):
    return ["shared" if mark == "S" else "full" for mark in marks]


@pytest.fixture
def config_with(make_config, tmp_path):
    """The configuration of a six-layer GLM whose config.json has no schedule but the given one."""

    def make(flags=None, **settings):
        published = TinyModel("glm_moe_dsa", num_layers=6).config
        published = {key: value for key, value in published.items() if key not in SCHEDULE_KEYS}
        (tmp_path / "config.json").write_text(json.dumps(published | settings))
        return make_config(tmp_path, **flags or {})

    return make


def test_another_architecture_is_refused_by_name(config_with, monkeypatch):
    # vLLM starts a process to inspect a model, unless it was registered as a class.
    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    ModelRegistry.register_model("OtherForCausalLM", DeepseekV3ForCausalLM)
    with refused("OtherForCausalLM", "DeepseekV32ForCausalLM and GlmMoe", "VLLM_PLUGINS"):
        config_with(architectures=["OtherForCausalLM"])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("kv_lora_rank", 256),
        ("qk_rope_head_dim", 32),
        ("index_head_dim", 64),
        ("hidden_act", "SiLU"),
        ("scoring_func", "softmax"),
        ("topk_method", "greedy"),
    ],
)
def test_sizes_and_routing_that_the_operators_lack_are_refused(config_with, key, value):
    with refused(key, f"it is {value!r}", "--hf-overrides"):
        config_with(**{key: value})


@pytest.mark.parametrize(("architecture", "positions"), [("deepseek_v32", 163_840), (GLM, 202_752)])
@pytest.mark.usefixtures("one_rank")
def test_the_longest_context_is_the_length_of_vllms_rope_tables(
    make_config, checkpoint, monkeypatch, architecture, positions
):
    config = make_config(checkpoint(architecture), max_model_len=positions)
    register_layers()
    with set_current_vllm_config(config):
        assert (
            len(initialize_model(config).model.layers[0].self_attn.rotary_emb.cos_sin_cache)
            == positions
        )
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    with refused(f"--max-model-len {positions + 1}", "rope tables", f"at most {positions}"):
        make_config(checkpoint(architecture), max_model_len=positions + 1)


def test_more_positions_do_not_lengthen_yarns_tables_but_a_larger_factor_does(make_config):
    overrides = {"max_position_embeddings": 200_000}
    with refused("--max-model-len 200000", "end at 163840", "at most 163840"):
        make_config(max_model_len=200_000, hf_overrides=overrides)
    rope = make_config().model_config.hf_config.rope_parameters | {"factor": 50.0}
    config = make_config(max_model_len=200_000, hf_overrides=overrides | {"rope_parameters": rope})
    assert config.model_config.max_model_len == 200_000


def test_vllm_itself_stops_at_the_drafts_rope_tables(make_config, checkpoint, tmp_path):
    saved = TinyModel(mtp=True).config
    saved["rope_scaling"] = saved["rope_scaling"] | {"factor": 2}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    draft = {"method": "mtp", "num_speculative_tokens": 1, "model": str(tmp_path)}
    config = make_config(checkpoint(mtp=True), max_model_len=9000, speculative_config=draft)
    assert config.model_config.max_model_len == 2 * 4096


@pytest.mark.parametrize(
    ("settings", "marks"),
    [
        ({}, "FFFFFF"),
        (dict.fromkeys(SCHEDULE_KEYS), "FFFFFF"),
        ({"index_topk_freq": 4, "index_skip_topk_offset": None}, "FFSSSF"),
        ({"index_topk_freq": 4}, "FFSSSF"),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 3}, "FFFSSS"),
        ({"index_topk_freq": 4, "indexer_types": types("FFFFFF")}, "FFSSSF"),
        ({"index_topk_pattern": "FSFFSS"}, "FSFFSS"),
        ({"indexer_types": types("FSSFSF")}, "FSSFSF"),
        ({"index_topk_freq": None, "indexer_types": types("FSSFSF")}, "FSSFSF"),
        ({"index_topk_freq": None, "indexer_types": types("FFFFFF")}, "FFFFFF"),
    ],
)
@pytest.mark.usefixtures("one_rank")
def test_layers_that_vllm_builds_to_reuse_top_k(config_with, settings, marks):
    config = config_with(**settings)
    register_layers()
    with set_current_vllm_config(config):
        layers = initialize_model(config).model.layers
    assert "".join("FS"[layer.self_attn.mla_attn.skip_topk] for layer in layers) == marks


@pytest.mark.usefixtures("one_rank")
def test_a_draft_is_built_from_a_schedule_of_nulls(config_with):
    flags = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    config = config_with(flags, num_nextn_predict_layers=1, **dict.fromkeys(SCHEDULE_KEYS))
    register_layers()
    with set_current_vllm_config(config):
        draft = initialize_model(config, model_config=config.speculative_config.draft_model_config)
    assert not draft.model.layers["6"].mtp_block.self_attn.mla_attn.skip_topk


@pytest.mark.parametrize(
    ("settings", "option", "cause", "remedy"),
    [
        ({"index_topk_freq": 0}, "index_topk_freq", "from 1 to 512", "published"),
        ({"index_topk_pattern": "SFFFFF"}, "index_topk_pattern", "layer 0", "its own"),
        ({"index_topk_freq": 2, "index_skip_topk_offset": 0}, "offset", "layer 0", "its own"),
        (
            {"index_topk_freq": 2, "indexer_types": types("FFSSSF")},
            "index_topk_freq",
            "layers [3]",
            "indexer_types",
        ),
        (
            {"index_topk_pattern": "FS", "indexer_types": types("FSSFFS")},
            "index_topk_pattern",
            "layers [2, 5]",
            "indexer_types",
        ),
    ],
)
def test_impossible_schedules_are_refused(config_with, settings, option, cause, remedy):
    with refused(option, cause, remedy):
        config_with(**settings)
