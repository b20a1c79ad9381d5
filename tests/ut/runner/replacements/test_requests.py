"""Behaviour that vLLM's kernels leave undefined, or that one batch cannot show."""

import numpy as np
import pytest
import torch
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.sample.states import SamplingStates
from vllm.v1.worker.gpu.states import RequestState

from tests.ut.runner.replacements.cases import MARKERS, installed
from tests.ut.runner.replacements.scenario import CPU, MAX_MODEL_LEN, VOCAB_SIZE, Scenario, int32
from vllm_ascend_sfa.runner.sampling.limits import check_sampling_limits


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


def admit(params):
    """What the input processor and then a worker do with a request that has passed validation."""
    params.update_from_generation_config({"eos_token_id": [2001, 2002, 2003]}, 2000)
    s = Scenario(0)
    sampler = s.sampler([{}], MARKERS[0])
    s.states.add_request("new", 9, [1] * 9, 0, params.max_tokens)
    sampler.add_request(s.idx_mapping_np[0], params)
    sampler.apply_staged_writes()
    return sampler(s.logits(), s.one_token_batch()).sampled_token_ids


@pytest.mark.parametrize(
    ("option", "make", "largest", "too_large"),
    [
        ("allowed_token_ids", lambda n: list(range(n)), 1024, 1025),
        ("logit_bias", lambda n: dict.fromkeys(range(n), 1.0), 1024, 1025),
        ("stop_token_ids", lambda n: list(range(n)), 112, 128),
        ("_all_stop_token_ids", lambda n: {n}, 2**31 - 1, 2**31),
        ("_bad_words_token_ids", lambda n: [[1]] * n, 128, 129),
        ("_bad_words_token_ids", lambda n: [[1] * n], 1024, 1025),
        ("_bad_words_token_ids", lambda n: [[n]], 2**31 - 1, 2**31),
        ("seed", int, 2**63 - 1, 2**63),
        ("max_tokens", int, 2 * 10**9, 2**31 - 1),
    ],
)
def test_options_that_would_stop_the_worker_are_refused(option, make, largest, too_large):
    accepted, refused = (
        SamplingParams(min_tokens=1, **{option: make(size)}) for size in (largest, too_large)
    )
    check_sampling_limits(accepted)
    admit(accepted)
    with pytest.raises(VLLMValidationError) as refusal:
        check_sampling_limits(refused)
    assert refusal.value.parameter in option
    with pytest.raises((ValueError, OverflowError)):
        admit(refused)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-300},
        {"top_k": 2**63},
        {"top_k": VOCAB_SIZE - 1, "top_p": 1e-300},
        {"top_p": 1 - 1e-7},
        {"min_p": 1e-300},
        {"min_p": 1.0},
        {"repetition_penalty": 1e300, "top_p": 0.5},
        {"repetition_penalty": 1e-300, "top_k": 2},
        {"logit_bias": {1: 1e300, 2: -1e300}, "top_p": 0.5},
        {"logit_bias": {1: float("nan")}, "top_k": 2, "logprobs": 3},
        {"min_tokens": 2 * 10**9, "max_tokens": 2 * 10**9},
        {"thinking_token_budget": 2**63},
        {"logprobs": -1},
        {"logprobs": 2 * VOCAB_SIZE},
        {"logprob_token_ids": [0] * 128},
        {"_bad_words_token_ids": [[]]},
        {"allowed_token_ids": [3] * 1024, "_bad_words_token_ids": [[3]], "top_p": 0.5},
    ],
    ids=lambda options: "-".join(options),
)
def test_extreme_options_that_are_accepted_yield_a_token(options):
    params = SamplingParams(**options)
    check_sampling_limits(params)
    tokens = admit(params)
    assert ((tokens >= 0) & (tokens < VOCAB_SIZE)).all()


@pytest.mark.parametrize("vocab_size", [257, 1024, 70_000])
@pytest.mark.parametrize("top_k", [None, 5, 300])
def test_truncation_of_a_long_row_follows_its_definition(vocab_size, top_k):
    """The oracle's rows fit one block of the running sums, and these take up to three levels."""
    top_p = [1e-6, 0.3, 0.6, 0.9, 0.99, 1]
    states = SamplingStates(len(top_p), vocab_size)
    for row, mass in enumerate(top_p):
        states.add_request(row, SamplingParams(top_p=mass, top_k=top_k or 0))
    states.apply_staged_writes()
    logits = Scenario(vocab_size).logits(len(top_p), vocab_size).round()

    ordered, order = logits.double().sort(dim=1, descending=True, stable=True)
    ordered[:, top_k or vocab_size :] = -torch.inf
    probabilities = ordered.float().softmax(dim=1).double()
    reqs = torch.arange(len(top_p))
    truncated = states.apply_top_k_top_p(logits.clone(), reqs, reqs.numpy()).gather(1, order)

    num_kept = truncated.isfinite().sum(dim=1, keepdim=True)
    assert torch.equal(
        truncated, ordered.masked_fill(torch.arange(vocab_size) >= num_kept, -torch.inf)
    )
    # The kept tokens reach the mass, and would not without the last. All is in fp32.
    mass, wanted = probabilities.cumsum(dim=1).gather(1, num_kept - 1), torch.tensor(top_p)[:, None]
    assert (mass >= wanted - 1e-6)[:-1].all()
    assert (mass - probabilities.gather(1, num_kept - 1) < wanted + 1e-6)[:-1].all()
    assert num_kept[-1] == min(top_k or vocab_size, vocab_size)


def test_all_logprobs_of_a_wide_vocabulary_are_in_order():
    """Wide enough to be scored in tiles of rows, which the oracle's cases are not."""
    logits, sampled = Scenario(0).logits(9, 130_000), torch.arange(9)
    ids, scores, ranks, *_ = installed("sample.logprob.compute_topk_scores")(
        logits, 130_000, sampled
    )
    expected = logits.double().log_softmax(dim=1)
    assert torch.equal(ids[:, 0].long(), sampled)
    assert torch.equal(logits.gather(1, ids[:, 1:].long()), logits.sort(descending=True).values)
    torch.testing.assert_close(scores, expected.gather(1, ids.long()).float())
    assert torch.equal(ranks, (logits >= logits.diagonal().unsqueeze(1)).sum(dim=1))
