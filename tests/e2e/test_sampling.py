"""vLLM's sampling options in a real engine without Triton, against transformers' logprobs."""

import json
from collections import Counter

import pytest
import torch
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from tests.e2e.engines import ON_CPU, engine
from vllm_ascend_sfa.accuracy.recording import make_prompts
from vllm_ascend_sfa.accuracy.reference import Reference

(PROMPT,) = make_prompts([200])
# How far the engine's logprobs may stray, and so how far a choice may miss a boundary.
SLACK = 1e-3 if ON_CPU else 0.3


@pytest.fixture(scope="module")
def llm(checkpoint):
    with engine(checkpoint()) as running:
        yield running


@pytest.fixture(scope="module")
def expected_after(checkpoint):
    """expected_after(answer) -> transformers' logprobs for each of its tokens."""
    reference = Reference(checkpoint())
    return lambda answer: reference.run(PROMPT + answer[:-1]).logprobs[len(PROMPT) - 1 :]


def sample(llm, *options):
    params = [SamplingParams(**{"max_tokens": 24, "ignore_eos": True} | each) for each in options]
    outputs = llm.generate([{"prompt_token_ids": PROMPT}] * len(params), params, use_tqdm=False)
    return [output.outputs[0] for output in outputs]


def answer_of(llm, **options):
    return list(sample(llm, options)[0].token_ids)


def test_a_seed_fixes_the_answer_whatever_shares_its_batch(llm):
    alone = answer_of(llm, seed=1)
    other, same, _ = sample(llm, {"seed": 2}, {"seed": 1}, {"temperature": 0})
    assert list(same.token_ids) == alone != list(other.token_ids)


@pytest.mark.parametrize(
    ("options", "lowest_allowed"),
    [
        ({"top_k": 3}, lambda row: row.topk(3).values[-1]),
        ({"min_p": 0.5}, lambda row: row.max() + torch.tensor(0.5).log()),
        ({"top_p": 0.3}, lambda row: (top := row.sort().values)[top.exp().cumsum(0) > 0.7][0]),
    ],
    ids=["top_k", "min_p", "top_p"],
)
def test_truncation_keeps_only_the_likely_tokens(llm, expected_after, options, lowest_allowed):
    answer = answer_of(llm, seed=0, **options)
    rows = expected_after(answer)
    assert all(row[t] >= lowest_allowed(row) - SLACK for row, t in zip(rows, answer, strict=True))
    assert answer != rows.argmax(-1).tolist()


def test_a_high_temperature_picks_less_likely_tokens(llm, expected_after):
    def mean_logprob(temperature):
        answer = answer_of(llm, seed=0, temperature=temperature)
        return expected_after(answer)[range(len(answer)), answer].mean()

    assert mean_logprob(0.2) > mean_logprob(1) > mean_logprob(2)


def test_penalties_and_logit_bias_follow_their_formulas(llm, expected_after):
    bias = {40: 9.0, 41: 7.0}
    options = {"frequency_penalty": 0.8, "presence_penalty": 1.5, "logit_bias": bias}
    answer = answer_of(llm, temperature=0, **options)
    assert answer.count(40) > 1
    for step, row in enumerate(expected_after(answer).clone()):
        for token, extra in bias.items():
            row[token] += extra
        for token, count in Counter(answer[:step]).items():
            row[token] -= 0.8 * count + 1.5
        assert row[answer[step]] >= row.max() - SLACK


def test_a_repetition_penalty_steers_away_from_seen_tokens(llm):
    def repeats(answer):
        return sum(token in PROMPT + answer[:step] for step, token in enumerate(answer))

    assert repeats(answer_of(llm, temperature=0, repetition_penalty=50.0)) == 0
    assert repeats(answer_of(llm, temperature=0)) > 0


def test_bad_words_and_allowed_tokens(llm):
    a, b = llm.get_tokenizer().encode("ab", add_special_tokens=False)
    options = {"seed": 0, "temperature": 2, "allowed_token_ids": [a, b]}
    free, guarded = sample(llm, options, options | {"bad_words": ["ab"]})
    assert set(free.text) == {"a", "b"}
    assert "ab" in free.text
    assert "ab" not in guarded.text


def test_structured_output_obeys_its_schema(llm):
    schema = {
        "type": "object",
        "properties": {"side": {"enum": ["left", "right"]}, "open": {"type": "boolean"}},
        "required": ["side", "open"],
        "additionalProperties": False,
    }
    grammar = StructuredOutputsParams(json=schema)
    options = {"structured_outputs": grammar, "max_tokens": 300, "ignore_eos": False, "seed": 0}
    answer = json.loads(sample(llm, options)[0].text)
    assert answer["side"] in ("left", "right")
    assert isinstance(answer["open"], bool)


def test_a_request_past_the_samplers_limits_is_refused_and_the_engine_goes_on(llm):
    with pytest.raises(VLLMValidationError, match="seed"):
        answer_of(llm, seed=2**63)
    assert len(answer_of(llm, seed=0)) == 24
