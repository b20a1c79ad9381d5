"""vLLM's sampling options in a real engine without Triton, against transformers' logprobs."""

import json
from collections import Counter

import pytest
import torch
from vllm import SamplingParams
from vllm.config.reasoning import ReasoningConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from tests.e2e.engines import ON_CPU, config_of, engine
from vllm_ascend_sfa.tools.comparison.recording import make_prompts
from vllm_ascend_sfa.tools.reference.logprobs import Reference

(PROMPT,) = make_prompts([200])
# How far the engine's logprobs may stray, and so how far a choice may miss a boundary.
SLACK = 1e-3 if ON_CPU else 0.3
REASONING = {"reasoning_config": ReasoningConfig(reasoning_start_str="<", reasoning_end_str=">")}


@pytest.fixture(scope="module")
def llm(checkpoint):
    with engine(checkpoint(), **REASONING) as running:
        yield running


@pytest.fixture(scope="module")
def reference(llm):
    return Reference(config_of(llm).model_config.model)


@pytest.fixture(scope="module")
def expected_after(reference):
    """expected_after(answer) -> transformers' logprobs for each of its tokens."""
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


def test_logprobs_of_sampled_likeliest_and_requested_tokens(llm, expected_after):
    options = {"seed": 0, "max_tokens": 6}
    likeliest, requested = sample(
        llm, options | {"logprobs": 3}, options | {"logprob_token_ids": [7, 9]}
    )
    assert all(len(step) >= 3 for step in likeliest.logprobs)
    assert all(step.keys() >= {7, 9} for step in requested.logprobs)
    for answer in (likeliest, requested):
        for step, row in zip(answer.logprobs, expected_after(list(answer.token_ids)), strict=True):
            assert all(abs(each.logprob - row[token]) <= SLACK for token, each in step.items())


def test_a_prompt_in_two_chunks_scores_the_tokens_it_asks_for(llm, reference):
    prompt, start = make_prompts([260])[0], 150
    ids = [[token, 5] for token in prompt[start + 1 :]]
    params = SamplingParams(
        max_tokens=1, prompt_logprobs=1, prompt_logprob_token_ids=ids, prompt_logprob_start=start
    )
    (output,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    expected = reference.run(prompt).logprobs[start:-1].gather(1, torch.tensor(ids))
    by_id = torch.as_tensor(output.prompt_token_id_logprobs)
    steps = output.prompt_logprobs[-len(ids) :]
    by_rank = [step[token].logprob for step, (token, _) in zip(steps, ids, strict=True)]
    torch.testing.assert_close(torch.tensor(by_rank), by_id[:, 0])
    # In 16 bits a near-tie among experts or picks can move a single position further.
    assert (by_id - expected).abs().quantile(1.0 if ON_CPU else 0.9) <= SLACK


def test_n_gives_distinct_answers(llm):
    params = SamplingParams(n=3, max_tokens=6, ignore_eos=True, seed=0)
    (output,) = llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)
    assert len({tuple(each.token_ids) for each in output.outputs}) == 3


def test_min_tokens_holds_back_a_stop_token(llm):
    answer = answer_of(llm, temperature=0, logit_bias={40: 50.0}, stop_token_ids=[40], min_tokens=5)
    assert answer.index(40) == 5 == len(answer) - 1


def test_a_thinking_budget_ends_the_reasoning(llm):
    start, end, filler = llm.get_tokenizer().encode("<>a", add_special_tokens=False)
    params = SamplingParams(max_tokens=7, thinking_token_budget=4, logit_bias={filler: 50.0})
    (output,) = llm.generate({"prompt_token_ids": [filler, start]}, params, use_tqdm=False)
    assert list(output.outputs[0].token_ids) == [filler] * 4 + [end] + [filler] * 2


def test_a_request_past_the_samplers_limits_is_refused_and_the_engine_goes_on(llm):
    with pytest.raises(VLLMValidationError, match="seed"):
        answer_of(llm, seed=2**63)
    assert len(answer_of(llm, seed=0)) == 24
