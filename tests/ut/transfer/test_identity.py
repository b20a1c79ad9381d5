"""Which engines may use each other's cache rows."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from vllm_ascend_sfa.transfer.identity import engine_identity, first_difference

MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}


@pytest.fixture(scope="module")
def difference(make_config, checkpoint):
    """Why an engine with these arguments cannot read from a plain one."""
    plain = engine_identity(make_config(checkpoint(mtp=True)))

    def difference(model=None, **args):
        config = make_config(model or checkpoint(mtp=True), **args)
        return first_difference(engine_identity(config), plain)

    return difference


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ({"dtype": "bfloat16"}, "--dtype is bfloat16 here and float32 there"),
        ({"kv_cache_dtype": "int8"}, "main cache format of layer 0 is int8 here and float32"),
        ({"attention_config": {"indexer_kv_dtype": "fp8"}}, "indexer cache format of layer 0"),
        ({"additional_config": {"max_attention_window": [None, 64]}}, "window of layer 1 is 64"),
        ({"hf_overrides": {"index_topk": 64}}, "top_k is 64 here and 96 there"),
        (MTP, "MTP draft"),
    ],
)
def test_a_difference_is_named(difference, args, named):
    assert named in difference(**args)


def test_the_layout_and_the_folder_make_no_difference(difference, checkpoint, tmp_path):
    copy = shutil.copytree(checkpoint(mtp=True), tmp_path / "copy")
    layout = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "block_size": 64}
    assert difference(copy, max_model_len=512, **layout) is None


def test_a_prefill_may_have_a_draft_that_the_decode_lacks(make_config, checkpoint):
    plain, drafting = (make_config(checkpoint(mtp=True), **args) for args in ({}, MTP))
    assert first_difference(engine_identity(plain), engine_identity(drafting)) is None


def test_a_fine_tune_differs(difference, checkpoint, tmp_path):
    copy = shutil.copytree(checkpoint(mtp=True), tmp_path / "copy")
    weights = load_file(checkpoint(mtp=True) / "model.safetensors")
    name = "model.layers.1.self_attn.o_proj.weight"
    (copy / "model.safetensors").unlink()
    save_file(weights | {name: weights[name] * 1.01}, copy / "model.safetensors")
    assert "weights' fingerprint" in difference(copy)
