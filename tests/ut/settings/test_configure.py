import json

import pytest
import torch
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.worker.utils import select_common_block_size

from tests.checkpoints import FP8_CONFIG
from tests.ut.ranks import cache_layers
from tests.ut.settings.refusal import refused
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.settings import configure
from vllm_ascend_sfa.settings.formats import indexer_cache_format, main_cache_format
from vllm_ascend_sfa.settings.parsed import settings_of
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel


def test_defaults(make_config):
    config = make_config(dtype="auto")
    assert config.model_config.dtype == torch.bfloat16
    assert main_cache_format(config).name == indexer_cache_format(config).name == "bfloat16"
    assert config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL_DECODE_ONLY
    assert config.compilation_config.mode == CompilationMode.NONE
    assert config.compilation_config.cudagraph_capture_sizes == [1, 2, 4, 8]
    assert config.parallel_config.worker_cls.endswith(".AscendSFAWorker")


def test_configuring_again_changes_nothing(make_config, checkpoint):
    config = make_config(checkpoint("glm_moe_dsa"), kv_cache_dtype="int8", block_size=64)
    parts = config.cache_config, config.parallel_config, config.compilation_config
    before = repr((parts, config.model_config.hf_config))
    configure(config)
    assert repr((parts, config.model_config.hf_config)) == before


@pytest.mark.parametrize(
    ("flags", "mode"),
    [
        ({"enforce_eager": True}, "NONE"),
        ({"optimization_level": 0}, "NONE"),
        ({"compilation_config": {"cudagraph_mode": "NONE"}}, "NONE"),
        ({"compilation_config": {"cudagraph_mode": "FULL"}}, "FULL_DECODE_ONLY"),
        ({"compilation_config": {"cudagraph_mode": "PIECEWISE", "mode": 3}}, "FULL_DECODE_ONLY"),
    ],
)
def test_graph_mode(make_config, flags, mode):
    compilation = make_config(**flags).compilation_config
    assert (compilation.cudagraph_mode.name, compilation.mode) == (mode, CompilationMode.NONE)


@pytest.mark.parametrize(
    "limit",
    [
        "max_cudagraph_capture_size",
        "max_decode_cudagraph_capture_requests",
        "max_decode_cudagraph_capture_tokens",
    ],
)
def test_each_limit_on_graphs_bounds_the_captured_steps(make_config, limit):
    compilation = make_config(compilation_config={limit: 4}).compilation_config
    assert compilation.cudagraph_capture_sizes == [1, 2, 4]


def test_glm_runs_dcp_as_deepseek_does(make_config, checkpoint):
    sizes = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    glm = make_config(checkpoint("glm_moe_dsa"), **sizes)
    asked = make_config(dcp_comm_backend="a2a", **sizes)
    for config, ignored in ((glm, []), (asked, ["--dcp-comm-backend"])):
        parallel, settings = config.parallel_config, settings_of(config)
        assert (parallel.dcp_q_replicate, parallel.dcp_comm_backend) == (False, "ag_rs")
        assert (list(settings.ignored), list(settings.notices)) == (ignored, [])


def test_fp64_noise_is_refused_on_an_npu(make_config, monkeypatch):
    monkeypatch.setattr(current_device(), "chip", lambda: "A3")
    with refused("--use-fp64-gumbel", "fp64", "Leave it out"):
        make_config(use_fp64_gumbel=True)


def test_under_pcp_the_loss_of_topk_sharing_is_announced(make_config, checkpoint):
    draft = {"method": "mtp", "num_speculative_tokens": 2, "index_share_for_mtp_iteration": True}
    for pcp in (1, 2):
        config = make_config(
            checkpoint(mtp=True), speculative_config=dict(draft), prefill_context_parallel_size=pcp
        )
        notices = " ".join(settings_of(config).notices)
        assert ("index_share_for_mtp_iteration is off" in notices) == (pcp == 2)


def test_a_declared_cache_scheme_sets_the_targets_and_the_drafts_main_cache(make_config, tmp_path):
    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True}
    settings = TinyModel(mtp=True).config
    settings["quantization_config"] = FP8_CONFIG | {"kv_cache_scheme": scheme}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    draft = {"method": "mtp", "num_speculative_tokens": 1, "kv_cache_dtype": "auto"}
    config = make_config(tmp_path, speculative_config=draft)
    assert main_cache_format(config).name == "fp8"
    assert config.speculative_config.kv_cache_dtype == config.cache_config.cache_dtype
    assert indexer_cache_format(config).name != "fp8"


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
@pytest.mark.parametrize(
    ("flag", "keys", "expected"),
    [
        ("auto", {}, "fp8"),
        ("bfloat16", {}, "bfloat16"),
        ("int8", {}, "int8"),
        ("auto", {"enable_sparse_sfa_c8": False}, "bfloat16"),
        ("auto", {"kv_cache_dtype": "int8"}, "int8"),
    ],
)
def test_the_users_choice_wins_over_a_declared_cache(
    make_config, tmp_path, family, flag, keys, expected
):
    declaration = {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}
    saved = TinyModel(family).config | {"quantization_config": declaration}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    config = make_config(tmp_path, dtype="bfloat16", kv_cache_dtype=flag, additional_config=keys)
    configure(config)  # as vLLM does for the draft's copy
    assert (main_cache_format(config).name, config.quant_config) == (expected, None)


@pytest.mark.parametrize(("asked", "size"), [(None, 128), (16, 16), (64, 64), (128, 128)])
def test_scheduler_and_both_caches_agree_on_the_block_size(make_config, asked, size):
    """With the flag omitted, or 16, 64 or 128, nothing changes the size afterwards."""
    config = make_config(**{"block_size": asked} if asked else {})
    layers = cache_layers(config)
    current_platform.update_block_size_for_backend(config)
    backends = [layer.get_attn_backend() for layer in layers]
    assert config.cache_config.block_size == select_common_block_size(size, backends) == size
    assert [layer.spec.block_size for layer in layers] == [size, size]


@pytest.mark.parametrize("size", [8, 24, 2048])
def test_other_block_sizes_are_refused_at_start_up(make_config, size):
    """The vendor's operators would not take them."""
    with refused(f"--block-size {size}", "multiples of 16 up to 1024", "128"):
        make_config(block_size=size)


@pytest.mark.parametrize(
    ("flags", "option", "cause", "remedy"),
    [
        ({"kv_cache_dtype": "int8_per_token_head"}, "--kv-cache-dtype", "has no", "int8"),
        ({"attention_config": {"indexer_kv_dtype": "bf16"}}, "indexer_kv_dtype", "bf16", "int8"),
        ({"cp_kv_cache_interleave_size": 48}, "--cp-kv-cache-interleave-size 48", "128", "divisor"),
        ({"additional_config": {"enable_typo": 1}}, "'enable_typo'", "such a key", "Leave"),
        ({"enable_lora": True}, "--enable-lora", "LoRA", "Leave it out"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb", "offloading", "Leave it out"),
        ({"offload_group_size": 2}, "--offload-group-size", "offloading", "Leave it out"),
        ({"enable_prompt_embeds": True}, "--enable-prompt-embeds", "embeddings", "Leave it out"),
        ({"runner": "pooling"}, "--runner pooling", "pooling", "Leave it out"),
        ({"attention_backend": "TRITON_MLA"}, "--attention-backend", "backend", "Leave it out"),
        ({"attention_config": {"use_non_causal": True}}, "use_non_causal", "causal", "Leave it"),
    ],
)
def test_a_refusal_names_option_cause_and_remedy(make_config, flags, option, cause, remedy):
    with refused(option, cause, remedy):
        make_config(**flags)


def test_a_cache_may_be_asked_for_by_the_models_own_dtype(make_config):
    config = make_config(
        dtype="bfloat16", kv_cache_dtype="bfloat16", attention_config={"indexer_kv_dtype": "bf16"}
    )
    assert main_cache_format(config).name == indexer_cache_format(config).name == "bfloat16"
