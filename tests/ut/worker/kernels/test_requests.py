"""Behaviour that vLLM's kernels leave undefined, or that one batch cannot show."""

import numpy as np
import pytest
import torch
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.states import RequestState

from tests.ut.worker.kernels.cases import MARKERS, installed
from tests.ut.worker.kernels.scenario import CPU, MAX_MODEL_LEN, VOCAB_SIZE, Scenario, int32
from vllm_ascend_sfa.worker.kernels.limits import check_sampling_limits


def test_samples_follow_the_softmax():
    draws, probabilities = 40_000, torch.tensor([0.5, 0.3, 0.0, 0.15, 0.05])
    tokens = installed("sample.gumbel.gumbel_sample")(
        (probabilities.log() * 2).expand(draws, -1),
        torch.zeros(draws, dtype=torch.int64),
        temperature=torch.tensor([2.0]),
        seed=torch.tensor([-3]),
        pos=torch.arange(draws),
        apply_temperature=True,
        is_drafting=False,
    )
    error = tokens.bincount(minlength=5) / draws - probabilities
    standard_error = (probabilities * (1 - probabilities) / draws).sqrt()
    assert (error.abs() <= 4 * standard_error).all()


@pytest.mark.parametrize("neighbour", [{"temperature": 0}, {"top_k": 60}, {"top_p": 0.5}])
def test_a_seeded_request_does_not_depend_on_its_neighbours(neighbour):
    def sample_even_rows(other):
        s = Scenario(0, num_reqs=32)
        sampler = s.sampler([{"top_k": 6, "top_p": 0.9}, other])
        return sampler(s.logits().round(), s.one_token_batch()).sampled_token_ids[::2]

    assert torch.equal(sample_even_rows(neighbour), sample_even_rows({"top_k": 2}))


@pytest.mark.parametrize("unknown", [-1, VOCAB_SIZE, 2**31 - 1])
def test_token_ids_outside_the_vocabulary_change_nothing(unknown):
    s = Scenario(0)
    s.states.all_token_ids.gpu[:, 0] = unknown
    options = {
        "temperature": 0,
        "min_tokens": 16,
        "stop_token_ids": [unknown],
        "logit_bias": {unknown: 100.0},
        "allowed_token_ids": [unknown, *range(VOCAB_SIZE)],
        "_bad_words_token_ids": [[unknown]],
        "logprob_token_ids": [unknown],
        "presence_penalty": 1e-9,
    }
    logits = s.logits()
    logits[0, 0] = logits[1, -1] = 20
    output = s.sampler([options])(logits, s.one_token_batch())
    assert torch.equal(output.sampled_token_ids[:, 0], logits.argmax(dim=1))


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_a_broken_row_yields_a_token_and_spares_the_others(value):
    def sample(is_broken):
        s = Scenario(0)
        sampler = s.sampler([{"top_k": 5, "top_p": 0.8, "min_p": 0.1, "logprobs": 2}])
        logits = s.logits()
        if is_broken:
            logits[0] = value
        return sampler(logits, s.one_token_batch()).sampled_token_ids[:, 0]

    tokens = sample(True)
    assert 0 <= tokens[0] < VOCAB_SIZE
    assert torch.equal(tokens[1:], sample(False)[1:])


def test_a_request_that_fills_the_context_stays_inside_its_row():
    history = torch.arange(2 * MAX_MODEL_LEN, dtype=torch.int32).view(2, -1)
    before, reqs = history.clone(), torch.tensor([0])
    computed, starts = int32([MAX_MODEL_LEN - 2, 0]), int32([0, 2])

    targets = installed("sample.prompt_logprob.get_prompt_logprobs_token_ids")(
        2, starts, reqs, computed, history
    )
    assert targets[0] == MAX_MODEL_LEN - 1

    last, total_len = torch.zeros(2, 1, dtype=torch.int64), int32([MAX_MODEL_LEN, 0])
    sampled = torch.tensor([[9]]), int32([1]), int32([0])
    post_update = installed("input_batch.post_update")
    post_update(reqs, computed, last, None, *sampled, starts, history, total_len)
    assert torch.equal(history, before)
    assert last[0] == 9


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_profile_run_samples_for_requests_that_have_no_tokens(dtype):
    s = Scenario(0)
    s.states = RequestState(s.max_reqs, MAX_MODEL_LEN, s.max_tokens, 0, VOCAB_SIZE, CPU)
    sampler = s.sampler([{"thinking_token_budget": 1}], MARKERS[1])
    for row in range(s.num_reqs):
        sampler.add_request(row, SamplingParams.for_sampler_warmup())
    sampler.apply_staged_writes()
    batch = InputBatch.make_dummy(s.num_reqs, s.num_reqs, InputBuffers(s.max_reqs, 16, CPU))
    logits = s.logits().to(dtype)
    logits[:, 7] = 50

    output = sampler(logits, batch)
    assert output.sampled_token_ids.tolist() == [[7]] * s.num_reqs
    scores = output.logprobs_tensors
    expected = logits.double().log_softmax(dim=1).gather(1, scores.logprob_token_ids)
    np.testing.assert_allclose(scores.logprobs, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("option", "make", "largest", "too_large"),
    [
        ("allowed_token_ids", lambda n: list(range(n)), 1024, 1025),
        ("logit_bias", lambda n: dict.fromkeys(range(n), 1.0), 1024, 1025),
        ("stop_token_ids", lambda n: list(range(n)), 112, 128),
        ("seed", int, 2**63 - 1, 2**63),
    ],
)
def test_options_that_would_stop_the_worker_are_refused(option, make, largest, too_large):
    def admit(params):
        params.update_from_generation_config({"eos_token_id": [2001, 2002, 2003]}, 2000)
        Scenario(0).sampler([{}]).add_request(0, params)

    accepted, refused = (
        SamplingParams(min_tokens=1, **{option: make(size)}) for size in (largest, too_large)
    )
    check_sampling_limits(accepted)
    admit(accepted)
    with pytest.raises(VLLMValidationError, match=option):
        check_sampling_limits(refused)
    with pytest.raises((ValueError, OverflowError)):
        admit(refused)
