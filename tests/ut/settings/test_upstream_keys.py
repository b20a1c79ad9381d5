"""Every key of vllm-ascend's releases is translated, ignored, or refused for its feature."""

from pathlib import Path

import pytest

from tests.ut.settings.refusal import refused
from vllm_ascend_sfa.settings.parsed import settings_of
from vllm_ascend_sfa.settings.upstream_keys import MISSING_FEATURES

LINES = (Path(__file__).parents[1] / "data/upstream_keys.txt").read_text().splitlines()
RELEASED = [key for line in LINES if not line.startswith("#") for key in line.split()]
HONOURED = {"enable_dsa_cp", "kv_cache_dtype", "enable_sparse_c8"}
HONOURED |= {"enable_sparse_sfa_c8", "enable_sparse_li_c8", "enable_flashcomm1"}
HONOURED |= {"enable_mlapo", "weight_nz_mode", "multistream_overlap_shared_expert"}
HONOURED |= {"lmhead_tensor_parallel_size"}


def nested(values):
    config = {}
    for key, value in values.items():
        section, _, inner = key.rpartition(".")
        (config.setdefault(section, {}) if section else config)[inner] = value
    return config


def test_every_released_key_starts_when_it_is_off(make_config):
    sections = {key.partition(".")[0] for key in RELEASED if "." in key}
    keys = set(RELEASED) - sections - HONOURED
    values = nested(dict.fromkeys(sorted(keys)))
    config = make_config(additional_config=values | dict.fromkeys(HONOURED))
    settings = settings_of(config)
    listed = {key.partition(".")[0] for key in settings.ignored}
    assert len(keys) > 150 and not settings.notices
    assert listed >= {key.partition(".")[0] for key in keys}


def test_the_keys_of_upstreams_glm_tests_start_with_a_notice(make_config):
    keys = {
        "ascend_compilation_config.fuse_qknorm_rope": False,
        "finegrained_tp_config.oproj_tensor_parallel_size": 8,
        "eplb_config.dynamic_eplb": "false",
        "enable_reduce_sample": "True",
    }
    settings = settings_of(make_config(additional_config=nested(keys)))
    assert sorted(settings.ignored) == sorted(keys)
    (notice,) = settings.notices
    assert "more memory" in notice


@pytest.mark.parametrize(
    ("key", "value", "feature"),
    [
        ("enable_force_eplb", "True", "made-up routing"),
        ("sparse_kv_offload_config.enabled", True, "offloading the rows"),
        ("rejection_sampler_config.enable_entropy_verify", True, "verify drafts"),
        ("hamming_sparse.enabled", True, "hashes"),
        ("enable_kvpp", True, "only DCP"),
    ],
)
def test_a_key_for_a_missing_feature_says_which(make_config, key, value, feature):
    with refused(key, feature, "Leave it out"):
        make_config(additional_config=nested({key: value}))


def test_no_missing_feature_is_made_up():
    assert MISSING_FEATURES.keys() <= set(RELEASED)


def test_the_oldest_spellings_are_translated(make_config):
    keys = {"kv_cache_dtype": "int8", "enable_sfa_cp": True, "enable_sparse_li_c8": "True"}
    config = make_config(additional_config=keys, tensor_parallel_size=2)
    assert config.cache_config.cache_dtype == config.attention_config.indexer_kv_dtype == "int8"
    assert settings_of(config).enable_dsa_cp
    assert len(settings_of(config).translated) == 3
    with refused("kv_cache_dtype", "--kv-cache-dtype fp8", "Keep only one"):
        make_config(additional_config=keys, kv_cache_dtype="fp8")
    with refused("enable_sfa_cp", "enable_dsa_cp", "Keep only one"):
        make_config(additional_config=keys | {"enable_dsa_cp": False})


@pytest.mark.parametrize(
    ("keys", "variable", "splits", "ignored"),
    [
        ({}, None, None, 0),
        ({"enable_flashcomm1": "True"}, None, True, 0),
        ({}, "1", True, 0),
        ({}, "0", None, 1),
        ({"enable_flashcomm1": False}, "1", None, 2),
        ({"enable_dsa_cp": False}, "1", False, 1),
    ],
)
def test_flashcomm_asks_for_the_token_split(
    make_config, monkeypatch, keys, variable, splits, ignored
):
    if variable is not None:
        monkeypatch.setenv("VLLM_ASCEND_ENABLE_FLASHCOMM1", variable)
    settings = settings_of(make_config(additional_config=keys, tensor_parallel_size=2))
    assert settings.enable_dsa_cp is splits
    assert (len(settings.translated), len(settings.ignored)) == (splits is True, ignored)
    assert len(settings.notices) == (splits is False)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"enable_mc2_hierarchy_comm": "True"}, True),
        ({"mc2_comm_alg": "hierarchy"}, True),
        ({"enable_mc2_hierarchy_comm": False, "mc2_comm_alg": "fullmesh"}, False),
    ],
)
def test_either_key_declares_a_hierarchical_network(make_config, keys, expected):
    settings = settings_of(make_config(additional_config=keys))
    assert settings.hierarchical_network is expected
    assert len(settings.translated if expected else settings.ignored) == len(keys)


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("enable_sparse_lic8", "enable_sparse_li_c8"),
        ("enable_mlpao", "enable_mlapo"),
        ("Enable-DSA-CP", "enable_dsa_cp"),
        ("finegrain_tp_config", "finegrained_tp_config"),
        ("scheduler_config.enable_balance_schedulng", "scheduler_config.enable_balance_scheduling"),
        ("enable_typo", None),
        ("enable_sparse_moe", None),
        ("scheduler_config.enable_fair_scheduling", None),
    ],
)
def test_only_a_real_typo_gets_a_suggestion(make_config, key, meant):
    with refused(key, "such a key", f"Did you mean {meant}?" if meant else "Leave it out"):
        make_config(additional_config=nested({key: True}))


def test_the_first_model_runner_is_refused_with_the_remedy(make_config, monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    with refused("VLLM_USE_V2_MODEL_RUNNER=0", "removed", "Unset it"):
        make_config()
