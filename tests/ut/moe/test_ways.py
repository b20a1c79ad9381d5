"""The choice of a way by size, its bound on memory, and the rounds of the all-to-all."""

import random
from dataclasses import replace

import numpy as np
import pytest

from vllm_ascend_sfa.moe.all_to_all import plan_rounds
from vllm_ascend_sfa.moe.hints import note_idle_hints
from vllm_ascend_sfa.moe.ways import (
    ExchangeSizes,
    Way,
    choose_way,
    most_bytes,
    round_capacity,
    step_bytes,
)
from vllm_ascend_sfa.settings.parsed import settings_of

GLM_DP32 = ExchangeSizes(
    tp=1,
    holders=32,
    whole_experts=True,
    local_experts=8,
    top_k=8,
    hidden=6144,
    expert_width=2048,
    float_bytes=2,
    int8=True,
    largest_step=8192,
    largest_graph=128,
    most_dispatched=64,
)


@pytest.mark.parametrize(
    ("changes", "tokens", "way"),
    [
        ({}, 4, Way.GATHERED),
        ({}, 5, Way.DISPATCHED),
        ({}, 64, Way.DISPATCHED),
        ({}, 128, Way.GATHERED),
        ({}, 129, Way.ALL_TO_ALL),
        ({"largest_step": 130}, 130, Way.GATHERED),
        ({"largest_step": 130, "most_dispatched": 128}, 130, Way.ALL_TO_ALL),
        ({"tp": 4, "holders": 8}, 8, Way.POOLED),
        ({"tp": 4, "holders": 8}, 256, Way.DISPATCHED),
        ({"tp": 4, "holders": 8}, 257, Way.ALL_TO_ALL),
        ({"holders": 4, "most_dispatched": 0}, 8192, Way.GATHERED),
        ({"whole_experts": False, "hint": "all_to_all"}, 8192, Way.GATHERED),
        ({"tp": 32, "holders": 1, "hint": "dispatch"}, 8192, Way.SUMMED),
        ({"hint": "gather"}, 8192, Way.GATHERED),
        ({"hint": "dispatch"}, 1, Way.DISPATCHED),
        ({"hint": "all_to_all", "largest_graph": 0}, 1, Way.ALL_TO_ALL),
    ],
    ids=str,
)
def test_the_way_of_a_step(changes, tokens, way):
    assert choose_way(replace(GLM_DP32, **changes), tokens) is way


def random_sizes(seed):
    pick = random.Random(seed).choice
    tp, holders = pick([1, 2, 4, 16]), pick([2, 3, 8, 16])
    return replace(
        GLM_DP32,
        tp=tp,
        holders=holders,
        local_experts=-(-256 // (tp * holders)),
        int8=pick([False, True]),
        largest_step=pick([64, 1500]),
        largest_graph=pick([0, 16, 512]),
        most_dispatched=pick([0, 3, 64]),
        hint=pick([None, None, "gather", "dispatch", "all_to_all"]),
    )


@pytest.mark.parametrize("seed", range(30))
def test_no_graph_waits_for_the_host_and_no_step_passes_the_bound(seed):
    sizes = random_sizes(seed)
    graphs = range(1, sizes.largest_graph + 1)
    assert Way.ALL_TO_ALL not in {choose_way(sizes, tokens) for tokens in graphs}
    steps = range(1, sizes.largest_step + 1)
    assert most_bytes(sizes, steps[-1]) == max(step_bytes(sizes, tokens) for tokens in steps)


def test_a_prefills_memory_does_not_grow_with_the_ranks():
    wide = replace(GLM_DP32, holders=128, local_experts=2)
    assert most_bytes(wide, 8192) == most_bytes(GLM_DP32, 8192) < 3.1 * 2**30


@pytest.mark.parametrize("seed", range(30))
def test_every_round_fits_and_only_a_busy_rank_needs_a_second(seed):
    sizes, generator = random_sizes(seed), np.random.default_rng(seed)
    tokens, capacity = sizes.share(sizes.largest_step), round_capacity(sizes, sizes.largest_step)
    liking = generator.dirichlet([generator.choice([0.01, 1, 100])] * sizes.ranks)
    choices = generator.multinomial(tokens * sizes.top_k, liking, sizes.ranks)
    choices = choices.clip(max=tokens * sizes.local_experts)
    rounds = plan_rounds(choices, capacity)
    for number in range(rounds.max() + 1):
        assert (choices * (rounds == number)).sum(0).max() <= capacity
    assert (rounds.any(0) == (choices.sum(0) > capacity)).all()


def test_a_hint_that_cannot_apply_gets_a_notice(make_config):
    for ep in (False, True):
        options = {"data_parallel_size": 2, "enable_expert_parallel": ep}
        config = make_config(additional_config={"expert_exchange": "dispatch"}, **options)
        note_idle_hints(config, None)
        assert any("expert_exchange" in each for each in settings_of(config).notices) != ep


@pytest.mark.parametrize(("batch", "is_idle"), [(8, True), (9, False)])
def test_an_all_to_all_that_graphs_leave_no_step_for_gets_a_notice(make_config, batch, is_idle):
    options = {"data_parallel_size": 2, "enable_expert_parallel": True}
    hint = {"expert_exchange": "all_to_all"}
    config = make_config(additional_config=hint, max_num_batched_tokens=batch, **options)
    note_idle_hints(config, None)
    assert any("expert_exchange" in each for each in settings_of(config).notices) == is_idle
