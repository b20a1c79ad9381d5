"""No request makes the sampler take more memory than the profile has reserved for it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.config.reasoning import ReasoningConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

from tests.ut.runner.replacements.scenario import CPU, draft_logits_cache, int32, rejection_sampler
from vllm_ascend_sfa.device.cpu.memory import PeakMemory
from vllm_ascend_sfa.ops.workspace import workspace_bytes

VOCAB_SIZE = 129_280
# Meta tensors have sizes and no values, so real sizes cost nothing. A host read would raise.
META = torch.device("meta")
WORKSPACE = workspace_bytes(META)


class DevicePeak(PeakMemory):
    def launch(self, kernel, args, kwargs):
        if kernel is torch.ops.aten.copy_.default and args[1].is_meta and args[0].is_cpu:
            return args[0]
        if kwargs.get("device") == CPU:
            return kernel(*args, **kwargs)
        return super().launch(kernel, args, kwargs)


def peak_of(function, *args):
    with DevicePeak() as memory:
        function(*args)
    return memory.peak


@pytest.fixture(autouse=True)
def _buffers_on_meta(monkeypatch):
    monkeypatch.setattr("vllm.platforms.current_platform.device_type", "meta")


def new_sampler(num_reqs, max_model_len=64, **settings):
    states = RequestState(num_reqs, max_model_len, 8192, 3, VOCAB_SIZE, META)
    reasoning = ReasoningConfig()
    reasoning._reasoning_start_token_ids = [1, 2, 3]
    reasoning._natural_reasoning_end_token_ids = reasoning._reasoning_end_token_ids = [4, 5]
    config = SimpleNamespace(reasoning_config=reasoning)
    return Sampler(config, num_reqs, VOCAB_SIZE, META, states, **settings)


def dummy_batch(num_reqs, num_tokens):
    return InputBatch.make_dummy(num_reqs, num_tokens, InputBuffers(num_reqs, num_tokens, META))


def project(hidden_states):
    return hidden_states.new_empty(len(hidden_states), VOCAB_SIZE, dtype=torch.bfloat16)


def sampling_peak(params, num_reqs, num_drafts=0, **settings):
    """The peak of a step's logits and sampling. Drafts come with their logits."""
    sampler, rows = new_sampler(num_reqs, **settings), num_reqs * (1 + num_drafts)
    for row in range(num_reqs):
        sampler.add_request(row, params)
    sampler.apply_staged_writes()
    batch, hidden_states = dummy_batch(num_reqs, rows), torch.empty(rows, 1, device=META)
    if not num_drafts:
        return peak_of(lambda: sampler(project(hidden_states), batch))

    batch.cu_num_logits, batch.cu_num_logits_np = batch.query_start_loc, batch.query_start_loc_np
    batch.logits_indices = batch.expanded_idx_mapping = torch.arange(rows, device=META)
    batch.expanded_local_pos = int32([0] * rows).to(META)
    cache = draft_logits_cache(1, 1, 1)
    cache.values = project(torch.empty(num_reqs, device=META))[:, None].repeat(1, num_drafts, 1)
    verifier = rejection_sampler(sampler, num_drafts)
    return peak_of(lambda: verifier(project(hidden_states), batch, cache))


@pytest.mark.parametrize("num_drafts", [0, 1, 3])
@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"top_p": 0.9, "repetition_penalty": 1.1}, {}),
        ({"top_p": 0.9, "top_k": VOCAB_SIZE - 1}, {}),
        ({"top_k": 50}, {"return_sampling_mask": True}),
        ({"logprobs": 20, "temperature": 0.5}, {}),
        ({"logprobs": -1, "temperature": 0.5}, {}),
    ],
)
def test_sampling_stays_inside_the_profile(options, settings, num_drafts):
    num_reqs = 1024
    profiled = sampling_peak(SamplingParams.for_sampler_warmup(), num_reqs) * (1 + num_drafts)
    peak = sampling_peak(SamplingParams(**options), num_reqs, num_drafts, **settings)
    assert peak <= profiled + WORKSPACE


@pytest.mark.parametrize(
    "options",
    [
        {"prompt_logprobs": 1},
        {"prompt_logprobs": 20_000},
        {"prompt_logprobs": -1},
        {"prompt_logprob_token_ids": np.zeros((999, 20), dtype=np.int32)},
    ],
    ids=["1", "20000", "all", "token_ids"],
)
def test_prompt_logprobs_stay_inside_the_workspace(options):
    num_tokens = 1000
    worker, batch = PromptLogprobsWorker(1, META), dummy_batch(1, num_tokens)
    batch.prefill_len_np = prompt_lens = np.array([num_tokens])
    hidden_states = torch.empty(num_tokens, 1, device=META)
    tokens = torch.empty(1, num_tokens, dtype=torch.int32, device=META)
    computed = tokens[:, 0]

    def score():
        worker.add_request(batch.req_ids[0], 0, SamplingParams(**options))
        step = project, hidden_states, batch
        by_rank = worker.compute_prompt_logprobs(*step, tokens, computed, prompt_lens)
        by_id = worker.compute_prompt_token_id_logprobs(*step, prompt_lens)
        (scores,) = [each.logprobs for each in by_rank.values()] + list(by_id.values())
        assert len(scores) == num_tokens - 1 and scores.is_cpu

    assert WORKSPACE / 4 < peak_of(score) <= WORKSPACE


@pytest.mark.parametrize("options", [{"presence_penalty": 1}, {"thinking_token_budget": 1}])
@pytest.mark.parametrize("num_long", [1, 256])
def test_admitting_long_prompts_stays_inside_the_workspace(options, num_long):
    sampler = new_sampler(256, max_model_len=2**20)
    sampler.req_states.prefill_len.np[:] = [2**20] * num_long + [10] * (256 - num_long)
    for row in range(256):
        sampler.add_request(row, SamplingParams(**options))
    assert 2**22 < peak_of(sampler.apply_staged_writes) <= WORKSPACE


def test_a_long_prompt_is_stored_without_an_index_of_its_size():
    states = new_sampler(4, max_model_len=2**17).req_states
    for name, length in enumerate((2**17, 10, 2**16)):
        states.add_request(str(name), length, [1] * length, 0, 1)
    assert peak_of(states.apply_staged_writes) < 2**16
