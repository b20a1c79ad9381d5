"""The lookup task on two DCP ranks with both int8 caches, with a sound indexer and a broken one."""

import pytest

from tests.e2e.engines import INT8_CACHES, TOP_K, engine, layout
from tests.stored import copy_of_model
from vllm_ascend_sfa.tools.comparison.recording import run_engine
from vllm_ascend_sfa.tools.tiny_model.lookup import LookupModel, make_questions, score


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    model = copy_of_model(LookupModel(), tmp_path_factory.mktemp("lookup"))
    with engine(model, **layout(tp=2, dcp=2), **INT8_CACHES) as running:
        yield running


def share_right(llm, questions):
    prompts = [question.prompt_tokens for question in questions]
    assert len(prompts[0]) >= 8 * TOP_K
    hops = len(questions[0].answer_tokens)
    recordings = run_engine(llm, prompts, hops, prompt_logprobs=False)
    return score(questions, [recording.answer for recording in recordings])


def test_the_links_are_found_at_eight_times_the_top_k(llm):
    assert share_right(llm, make_questions(8, hops=16)) >= 0.99


def test_control_with_dcp_local_indexer_slots_the_answers_are_guesses(llm):
    # One hop each, so that no miss is merely the result of an earlier one.
    questions = make_questions(48, hops=1, seed=1)
    llm.collective_rpc("plant_fault", args=("dcp_local_slots",))
    try:
        faulty = share_right(llm, questions)
    finally:
        llm.collective_rpc("plant_fault", args=(None,))
    print(f"{faulty:.1%} right with the fault")
    # Any selection of 96 keys holds an eighth of the links.
    assert faulty <= 1 / 8
    assert llm.reset_prefix_cache()
    assert share_right(llm, questions) >= 0.99
