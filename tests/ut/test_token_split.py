"""Which steps are split, at the published widths."""

import json
from pathlib import Path

import pytest

from vllm_ascend_sfa import token_split
from vllm_ascend_sfa.moe import ways
from vllm_ascend_sfa.settings.parsed import settings_of
from vllm_ascend_sfa.token_split import largest_unsplit_step, least_split_step, splits_tokens

GLM = Path(__file__).parents[2] / "examples/configs/glm-5"
WIDE = {"data_parallel_size": 8, "enable_expert_parallel": True}


@pytest.fixture
def glm(make_config):
    def make(asked=None, model=GLM, **options):
        keys = {} if asked is None else {"enable_dsa_cp": asked}
        options = {"tensor_parallel_size": 4, "max_num_batched_tokens": 16384} | options
        return make_config(model, dtype="bfloat16", additional_config=keys, **options)

    return make


def test_by_default_a_step_is_split_from_where_it_sends_fewer_bytes(glm):
    """Four ranks send what is gathered or scattered three times, and what is summed six."""
    weights = 2048 * 64 * 256 + 512 * 64 * (192 + 256) + 3 * 6144 * 2048

    def split_numbers(tokens):
        gathered, exchanged, scattered = weights + tokens * 704, tokens * 64 * 256, tokens * 6144
        return 3 * (gathered + scattered) + 3 * exchanged // 4

    def unsplit_numbers(tokens):
        return 2 * 2 * 3 * tokens * 6144

    config = glm(**WIDE)
    least = least_split_step(config)
    assert split_numbers(least) < unsplit_numbers(least)
    assert split_numbers(least - 1) >= unsplit_numbers(least - 1)
    assert splits_tokens(config, least) and not splits_tokens(config, least - 1)
    assert largest_unsplit_step(config) == least - 1


def test_on_request_smaller_steps_are_split_but_no_short_prompt(glm):
    assert 256 < least_split_step(glm(True, **WIDE)) < least_split_step(glm(**WIDE)) / 4


@pytest.mark.parametrize(("asked", "tp"), [(False, 4), (True, 1), (None, 1)])
def test_nothing_is_split_against_the_users_wish_or_without_tp(glm, asked, tp):
    config = glm(asked, tensor_parallel_size=tp)
    assert least_split_step(config) is None and largest_unsplit_step(config) == 16384


@pytest.mark.parametrize("holders", [2, 3, 8])
def test_no_step_that_the_experts_pool_is_split(make_config, holders):
    options = {"tensor_parallel_size": 2, "data_parallel_size": holders}
    config = make_config(additional_config={"enable_dsa_cp": True}, **options)
    sizes, least = ways.ExchangeSizes.of(config, None), least_split_step(config)
    assert ways.choose_way(sizes, least - 1) is ways.Way.POOLED
    assert ways.choose_way(sizes, least) is not ways.Way.POOLED


def test_a_user_is_told_of_heads_that_one_rank_cannot_take(glm, tmp_path):
    heads = {"num_attention_heads": 96, "num_key_value_heads": 96}
    keys = json.loads((GLM / "config.json").read_text()) | heads
    (tmp_path / "config.json").write_text(json.dumps(keys))
    config = glm(True, tmp_path)
    token_split.note_if_never_split(config)
    assert least_split_step(config) is None
    assert any("all 96 heads" in notice for notice in settings_of(config).notices)


def test_a_user_is_told_of_a_batch_that_is_too_small_to_split(glm):
    least = least_split_step(glm(True))
    small, large = (glm(True, max_num_batched_tokens=batch) for batch in (least - 1, least))
    for config in small, large:
        token_split.note_if_never_split(config)
    assert token_split.least_split_batch(small) is None
    assert f"--max-num-batched-tokens of at least {least}" in settings_of(small).notices[-1]
    assert token_split.least_split_batch(large) == least
    assert settings_of(large).notices == settings_of(small).notices[:-1]
