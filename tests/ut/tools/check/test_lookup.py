import itertools
import re

import pytest
from transformers import AutoTokenizer

from tests.ut.tools.check.stand_in import select_wrongly_in_last_layer
from vllm_ascend_sfa.tools.reference.logprobs import Reference
from vllm_ascend_sfa.tools.reference.precision import FULL_PRECISION, Precision
from vllm_ascend_sfa.tools.tiny_model.lookup import LookupModel, make_questions, score


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return LookupModel().write(tmp_path_factory.mktemp("lookup"))


def share_right(reference):
    """Of 100 lookups, each after a right answer so far."""
    (question,) = make_questions(1, hops=100)
    prompt = question.prompt_tokens
    assert len(prompt) >= 8 * reference.index_topk
    logprobs = reference.run(prompt + question.answer_tokens[:-1]).logprobs
    return score([question], [logprobs[len(prompt) - 1 :].argmax(-1).tolist()])


def test_transformers_follows_the_links(directory):
    assert share_right(Reference(directory, FULL_PRECISION)) == 1


def test_glm_follows_them_with_a_shared_top_k_and_the_coarsest_rounding(tmp_path):
    directory = LookupModel("glm_moe_dsa").write(tmp_path)
    assert share_right(Reference(directory, Precision("bfloat16", "fp8", "fp8"))) == 1


def test_one_faulty_indexer_finds_a_link_only_by_luck(directory):
    reference = Reference(directory)
    select_wrongly_in_last_layer(reference)
    # Any 96 keys hold an eighth of the links.
    assert share_right(reference) < 2 / 8


@pytest.mark.parametrize("links", [2, 384, 2000])
def test_the_answer_is_what_the_prompt_says(links):
    for question in make_questions(3, links, hops=5, seed=links):
        listed = re.findall(r" (\d+)->(\d+)", question.prompt)
        assert len(listed) == links
        assert len(dict(listed)) == len(set(listed)), "a number leads to one other only"
        path = (question.prompt.split()[-1] + question.answer).split("->")
        assert len(path) == 6
        assert set(itertools.pairwise(path)) <= set(listed)


def test_the_saved_tokenizer_reads_and_writes_the_task(directory):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    (question,) = make_questions(1)
    tokens = question.prompt_tokens + question.answer_tokens
    assert tokenizer.encode(question.prompt + question.answer) == tokens
    assert tokenizer.decode(tokens) == question.prompt + question.answer
    assert len(tokenizer) == LookupModel().config["vocab_size"]


def test_missing_and_misplaced_tokens_count_as_wrong():
    questions = make_questions(2, hops=4)
    first, second = (question.answer_tokens for question in questions)
    assert score(questions, [first[:3], second[1:]]) == 3 / 8
