"""`finegrained_tp_config`: which sizes are taken, and what they save."""

import pytest

from tests.ut.settings.refusal import refused
from vllm_ascend_sfa.settings.parsed import settings_of
from vllm_ascend_sfa.settings.vocabulary import shard_group_sizes
from vllm_ascend_sfa.tools.plan.stages import build_stages

HEAD, EMBEDDING = "lmhead_tensor_parallel_size", "embedding_tensor_parallel_size"


@pytest.fixture
def configured(make_config):
    def make(section, dp=12, top_level=None, **engine_args):
        keys = {"finegrained_tp_config": section} | (top_level or {})
        return make_config(additional_config=keys, data_parallel_size=dp, **engine_args)

    return make


@pytest.mark.parametrize(
    ("section", "shards", "groups"),
    [
        ({HEAD: 4}, (4, 1), [4]),
        ({HEAD: 12, EMBEDDING: 3}, (12, 3), [3, 12]),
        ({HEAD: 6, EMBEDDING: 6}, (6, 6), [6]),
        ({HEAD: 0, EMBEDDING: 1}, (1, 1), []),
    ],
)
def test_divisors_of_the_dp_size_are_taken_as_given(configured, section, shards, groups):
    config = configured(section)
    settings = settings_of(config)
    assert (settings.head_dp_shards, settings.embedding_dp_shards) == shards
    assert shard_group_sizes(config) == groups
    assert not settings.notices and not settings.ignored


@pytest.mark.parametrize(("dp", "asked", "taken"), [(12, 8, 6), (12, 10**30, 12), (1, 16, 1)])
def test_another_size_is_lowered_with_a_notice(configured, dp, asked, taken):
    settings = settings_of(configured({HEAD: asked}, dp))
    assert settings.head_dp_shards == taken
    (notice,) = settings.notices
    assert f"{HEAD} is {taken} in place of {asked}" in notice


def test_the_old_spelling_counts_unless_the_section_has_the_key(configured):
    assert settings_of(configured({}, top_level={HEAD: 3})).head_dp_shards == 3
    assert settings_of(configured({HEAD: 0}, top_level={HEAD: 3})).head_dp_shards == 1


@pytest.mark.parametrize("value", [-2, 2.0, "2", True, [2]])
def test_what_is_no_number_of_ranks_is_refused(configured, value):
    with refused(EMBEDDING, "not a number of ranks", "a divisor of --data-parallel-size"):
        configured({EMBEDDING: value})


def test_the_sections_other_keys_are_ignored_by_name(configured):
    others = [f"{layer}_tensor_parallel_size" for layer in ("oproj", "mlp", "olora")]
    settings = settings_of(configured({HEAD: 2} | dict.fromkeys(others, 2)))
    assert settings.ignored == tuple(f"finegrained_tp_config.{key}" for key in others)
    assert any("more memory" in notice for notice in settings.notices)


def test_a_plan_sees_the_smaller_weights(configured):
    def weight_bytes(section):
        (stage,) = build_stages(configured(section, dp=4))
        return stage.weight_bytes

    table, whole = 512 * 192 * 4, weight_bytes({})
    assert whole - weight_bytes({HEAD: 4}) == table * 3 // 4
    assert whole - weight_bytes({EMBEDDING: 2}) == table // 2
