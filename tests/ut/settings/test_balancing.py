"""vLLM's flags for expert load balancing, and vllm-ascend's keys for it."""

import pytest

from tests.ut.settings.refusal import refused
from vllm_ascend_sfa.settings.parsed import settings_of

EP4 = {"tensor_parallel_size": 4, "enable_expert_parallel": True}
MTP = {"method": "mtp", "num_speculative_tokens": 1}


def keys(**eplb_config):
    return {"additional_config": {"eplb_config": {"dynamic_eplb": True} | eplb_config}}


def counts(config):
    eplb = config.parallel_config.eplb_config
    return eplb.num_redundant_experts, eplb.window_size, eplb.step_interval


def test_the_plain_flag_keeps_vllms_defaults(make_config):
    config = make_config(enable_eplb=True, **EP4)
    eplb = config.parallel_config.eplb_config
    assert counts(config) == (0, 1000, 3000)
    assert (eplb.use_async, eplb.communicator) == (True, "torch_nccl")
    assert not settings_of(config).notices


def test_the_plain_flag_takes_the_counts_of_upstreams_keys(make_config):
    given = {"eplb_config": {"num_redundant_experts": 8}}
    assert counts(make_config(enable_eplb=True, additional_config=given, **EP4)) == (8, 1000, 3000)


@pytest.mark.parametrize(
    ("field", "value", "cause", "remedy"),
    [
        ("policy", "swift", "one policy", "Leave it out"),
        *(
            ("communicator", name, "between NPUs", "torch_gloo")
            for name in ("nixl", "pynccl", "symm_mem", "torch_xccl")
        ),
        ("num_redundant_experts", 1024, "1023", "Use fewer"),
    ],
)
def test_a_field_that_cannot_be_served_is_refused(make_config, field, value, cause, remedy):
    with refused(f"{field} in --eplb-config", cause, remedy):
        make_config(enable_eplb=True, eplb_config={field: value}, **EP4)


def test_the_keys_of_upstreams_deployments_reach_the_draft_too(
    make_config, checkpoint, monkeypatch
):
    monkeypatch.setenv("DYNAMIC_EPLB", "true")
    given = keys(
        dynamic_eplb="true",
        expert_heat_collection_interval=2048,
        algorithm_execution_interval=200,
        num_redundant_experts=16,
        eplb_policy_type=2,
    )
    config = make_config(checkpoint(mtp=True), speculative_config=dict(MTP), **given, **EP4)
    assert config.parallel_config.enable_eplb and counts(config) == (16, 2048, 2248)
    assert config.speculative_config.resolved_draft_num_redundant_experts == 16
    settings = settings_of(config)
    assert len(settings.translated) == 4
    assert settings.ignored == ("eplb_config.eplb_policy_type", "DYNAMIC_EPLB")
    (notice,) = settings.notices
    assert "vLLM's policy" in notice


def test_the_switch_alone_takes_upstreams_intervals_and_the_fewest_copies(make_config):
    config = make_config(data_parallel_size=3, enable_expert_parallel=True, **keys())
    assert counts(config) == (2, 600, 650)


def test_the_keys_of_0_11_are_translated(make_config):
    old = {"dynamic_eplb": True, "init_redundancy_expert": 4}
    old |= {"num_iterations_eplb_update": 400, "num_wait_worker_iterations": 30}
    assert counts(make_config(additional_config=old, **EP4)) == (4, 400, 430)


def test_a_flag_wins_over_a_default_and_may_not_contradict_a_key(make_config):
    flags = {"enable_eplb": True, "eplb_config": {"window_size": 70, "num_redundant_experts": 8}}
    assert counts(make_config(**flags, **keys(), **EP4)) == (8, 70, 650)
    with refused("expert_heat_collection_interval", "window_size 70", "Keep only one"):
        make_config(**flags, **keys(expert_heat_collection_interval=50), **EP4)


def test_without_the_switch_nothing_is_balanced(make_config, monkeypatch):
    monkeypatch.setenv("DYNAMIC_EPLB", "1")
    config = make_config(**keys(dynamic_eplb=False, num_redundant_experts=4), **EP4)
    assert not config.parallel_config.enable_eplb and counts(config)[0] == 0
    assert len(settings_of(config).ignored) == 3
    assert "not balanced" in settings_of(config).notices[0]


def test_collecting_in_one_phase_gets_a_notice(make_config):
    given = keys(dynamic_eplb=None, load_collection_phase="decode")
    (notice,) = settings_of(make_config(enable_eplb=True, **given, **EP4)).notices
    assert "both count" in notice


@pytest.mark.parametrize(
    ("key", "value", "cause", "remedy"),
    [
        ("expert_map_path", "map.json", "maps of experts", "--enable-eplb"),
        ("expert_map_record_path", "map.json", "maps of experts", "--enable-eplb"),
        ("num_redundant_experts", 3, "evenly", "0, 4, 8"),
        ("num_redundant_experts", "4", "not a count", "from 0"),
        ("expert_heat_collection_interval", 0, "not a count", "from 1"),
    ],
)
def test_a_key_that_cannot_be_translated_is_refused(make_config, key, value, cause, remedy):
    with refused(key, cause, remedy):
        make_config(**keys(**{key: value}), **EP4)


@pytest.mark.parametrize("ranks", [{"tensor_parallel_size": 2}, {"enable_expert_parallel": True}])
def test_the_switch_needs_ranks_that_divide_the_experts(make_config, ranks):
    with refused("dynamic_eplb", "several ranks", "--enable-expert-parallel"):
        make_config(**keys(), **ranks)
