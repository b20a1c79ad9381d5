"""Two address spaces on two ranks, and controls that show the comparison notices a mix-up."""

import pytest
from vllm import SamplingParams

from tests.e2e.engines import TOP_K, assert_matches_transformers, engine, judge, layout
from tests.e2e.probes import WorkerProbes
from vllm_ascend_sfa.attention.backend import AscendSFABackend
from vllm_ascend_sfa.tools.comparison.recording import (
    greedy_sampling,
    make_prompts,
    record,
    run_engine,
)

ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0)


class Probes(WorkerProbes):
    def watch_prefills(self):
        """Records each step's prefills, gathered blocks and tokens of dense attention."""
        (group,) = (g for g in self.model_runner.attn_groups[0] if g.backend is AscendSFABackend)
        planner, self._prefills = group.get_metadata_builder()._planner, []

        def plan(common, first, *arguments, **options):
            made = type(planner).plan(planner, common, first, *arguments, **options)
            parts = [part for use in made.uses for each in use.stretches for part in each.dense]
            dense = sum(run.query_ends[-1] for part in parts for run in part.runs)
            gathers = [len(use.blocks) for use in made.uses]
            self._prefills.append([common.num_reqs - first, gathers, dense])
            return made

        planner.plan = plan

    def prefills(self):
        return self._prefills


@pytest.fixture(scope="module")
def llm(checkpoint):
    parallel = layout(tp=2, dcp=2, interleave=128)
    options = {"max_num_batched_tokens": 100, "worker_extension_cls": f"{__name__}.Probes"}
    with engine(checkpoint(), **parallel, **options) as running:
        yield running


def test_every_rank_holds_every_indexer_key(llm):
    # Requests that end at different times return their blocks to the pool out of order.
    llm.generate([{"prompt_token_ids": p} for p in make_prompts([270, 9])], use_tqdm=False)
    assert llm.reset_prefix_cache()
    llm.collective_rpc("poison_caches")
    llm.collective_rpc("record_picks")
    llm.generate({"prompt_token_ids": make_prompts([300])[0]}, ONE_TOKEN, use_tqdm=False)

    picks = llm.collective_rpc("recorded_picks")
    assert picks[0] == picks[1]
    for rows in picks[0].values():
        assert [len(set(row) - {-1}) for row in rows] == [min(p + 1, TOP_K) for p in range(300)]
    keys = llm.collective_rpc("written_rows", args=("indexer",))
    assert len(keys[0]) == 300
    assert keys[0] == keys[1]
    assert [len(rank) for rank in llm.collective_rpc("written_rows", args=("main",))] == [172, 128]


def test_prefills_that_share_a_prefix_gather_it_once(llm):
    """After one prompt of three blocks, four that add 20 to 26 tokens to its first two."""
    assert llm.reset_prefix_cache()
    llm.collective_rpc("watch_prefills")
    first, *endings = make_prompts([520, 20, 22, 24, 26], seed=1)
    run_engine(llm, [first], new_tokens=1, prompt_logprobs=False)
    # Paused, so that the scheduler meets all four at once.
    llm.llm_engine.engine_core.call_utility("pause_scheduler", "keep", False)
    requests = [{"prompt_token_ids": first[:512] + each} for each in endings]
    llm.enqueue(requests, greedy_sampling(4, prompt_logprobs=False), use_tqdm=False)
    llm.llm_engine.engine_core.call_utility("resume_scheduler")
    report = judge(llm, [record(each) for each in llm.wait_for_completion(use_tqdm=False)])
    assert report.passed, f"\n{report}"

    by_rank = llm.collective_rpc("prefills")
    assert [steps[-1] for steps in by_rank] == [[4, [2 + 4], 0]] * 2
    assert all(steps[0][2] for steps in by_rank), "the first chunk attends densely"


@pytest.mark.parametrize("fault", ["dcp_local_slots", "fresh_tensor"])
def test_control_a_faulty_indexer_builder_is_noticed(llm, fault):
    prompts = make_prompts([280])
    llm.collective_rpc("plant_fault", args=(fault,))
    try:
        faulty = run_engine(llm, prompts)
    finally:
        llm.collective_rpc("plant_fault", args=(None,))
    assert not judge(llm, faulty).passed
    assert_matches_transformers(llm, prompts)
