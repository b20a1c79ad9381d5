"""The runner's replacements through torch_npu: the CPU's results, and only AI Core kernels.

Each call of each case is made twice, on the CPU and on a copy of its arguments on the NPU.
"""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker
from vllm.v1.worker.gpu.states import RequestState

from tests.dry_npu import card
from tests.ut.worker.kernels.cases import (
    CASES,
    NUM_SEEDS,
    VERIFY,
    WHOLE_SAMPLER,
    assert_same,
    installed,
    scenario_for,
)
from tests.ut.worker.kernels.scenario import VOCAB_SIZE, Scenario
from vllm_ascend_sfa.worker.kernels import register_runner_kernels

NPU = torch.device("npu")
SHARED_FIELDS = {"cpu", "np"}  # Two views of one host buffer, which both calls fill alike.
HOST_FIELDS = {"seq_lens_cpu_upper_bound", "in_progress_prompt_logprobs", "token_id_scores"}


@pytest.fixture(autouse=True)
def _scenarios_on_the_cpu(monkeypatch):
    register_runner_kernels()
    monkeypatch.setattr(current_platform, "device_type", "cpu")
    monkeypatch.setattr("vllm.v1.worker.gpu.buffer_utils.is_uva_available", lambda: False)


def fields_of(value):
    if not type(value).__module__.startswith("vllm."):
        return {}
    return {name: getattr(value, name) for name in getattr(value, "__slots__", None) or vars(value)}


def on_npu(value, copies):
    """A deep copy with every device tensor on the NPU."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, torch.Tensor):
        # Tables of addresses are for Triton alone.
        clone = value if value.dtype == torch.uint64 else value.to(NPU)
    elif isinstance(value, torch.device):
        clone = NPU
    elif type(value) in (list, tuple):
        clone = type(value)(on_npu(item, copies) for item in value)
    elif type(value) is dict:
        clone = {key: on_npu(item, copies) for key, item in value.items()}
    elif fields := fields_of(value):
        clone = copy.copy(value)
        for name, field in fields.items():
            if name not in SHARED_FIELDS:
                field = copy.deepcopy(field) if name in HOST_FIELDS else on_npu(field, copies)
                object.__setattr__(clone, name, field)
    else:
        clone = copy.copy(value)
    copies[id(value)] = clone
    return clone


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value.cpu()]
    if not isinstance(value, list | tuple):
        value = list((value if isinstance(value, dict) else fields_of(value)).values())
    return [tensor for item in value for tensor in tensors_in(item)]


class CallOnBoth:
    def __init__(self, name):
        self.target, self.launches = installed(name), Counter()

    def __call__(self, *args, **kwargs):
        if not asks_for_fp64(args[0], kwargs):
            npu_args, npu_kwargs = on_npu((args, kwargs), {})
            with card.watching() as launches:
                npu_result = self.target(*npu_args, **npu_kwargs)
            torch.npu.synchronize()
            self.launches += launches
        result = self.target(*args, **kwargs)
        if not asks_for_fp64(args[0], kwargs):
            assert_same(tensors_in(npu_result), tensors_in(result))
            if not isinstance(args[0], PromptLogprobsWorker):  # It holds rows not yet written.
                assert_same(tensors_in((npu_args, npu_kwargs)), tensors_in((args, kwargs)))
        return result

    def __getitem__(self, grid):
        return self


def asks_for_fp64(owner, kwargs):
    """An NPU refuses --use-fp64-gumbel at start-up."""
    sampler = getattr(owner, "sampler", owner)
    return kwargs.get("use_fp64") or getattr(sampler, "use_fp64_gumbel", False)


def launches_of(name, seed, num_reqs=8):
    call = CallOnBoth(name)
    CASES[name](scenario_for(name, seed, num_reqs), call)
    return call.launches


def sampler_launches(options):
    scenario, call = Scenario(0), CallOnBoth(WHOLE_SAMPLER)
    call(scenario.sampler(options), scenario.logits().bfloat16(), scenario.one_token_batch())
    return call.launches


def kernels_over(launches, width):
    """The kernels that take or give a tensor with a side of `width`."""
    wide = [call for call in launches.elements() if any(width in t.shape for t in call.tensors)]
    return [call.kernel for call in wide]


@pytest.mark.parametrize("name", CASES)
def test_gives_the_cpus_results_on_the_ai_core(name):
    launches = sum((launches_of(name, seed) for seed in range(NUM_SEEDS[name])), Counter())
    assert launches
    assert card.faults(launches) == []


@pytest.mark.parametrize("name", [name for name in CASES if "prompt_logprob" not in name])
def test_a_large_batch_takes_no_more_launches_and_stays_on_the_ai_core(name):
    """CANN moves some kernels to the AI-CPU past 100 indices. Prompts are scored one by one."""
    seed = NUM_SEEDS[name] - 1
    large = launches_of(name, seed, num_reqs=104)
    assert card.faults(large) == []
    assert large.total() == launches_of(name, seed).total()


def test_greedy_sampling_passes_over_the_vocabulary_once():
    assert kernels_over(sampler_launches([{"temperature": 0}]), VOCAB_SIZE) == ["ArgMax"]


def test_greedy_verification_passes_over_the_vocabulary_once():
    assert kernels_over(launches_of(VERIFY, seed=0), VOCAB_SIZE) == ["ArgMax"]


def test_top_k_orders_only_as_many_logits_as_the_batch_keeps():
    launches = sampler_launches([{"top_k": 7, "top_p": 0.5}, {"top_k": 3}, {"temperature": 0}, {}])
    (ordering,) = [call for call in launches if call.kernel.startswith(("Topk", "Sort"))]
    assert ordering.tensors[-1].shape[1] == 7


def test_top_p_orders_the_vocabulary_once_and_takes_no_running_sum_across_it():
    vocab_size, call = 70_000, CallOnBoth("sample.states.SamplingStates.apply_top_k_top_p")
    states = installed("sample.states.SamplingStates")(2, vocab_size)
    states.add_request(0, SamplingParams(top_p=0.9))
    states.apply_staged_writes()
    call(states, Scenario(0).logits(2, vocab_size).round(), torch.arange(2), np.arange(2))

    assert card.faults(call.launches) == []
    assert kernels_over(call.launches, vocab_size).count("Sort") == 1
    sums = [each.tensors[0].shape[1] for each in call.launches if each.kernel == "Cumsum"]
    assert sums and max(sums) < 300


def test_the_runner_stores_the_drafts_of_a_large_batch_on_the_ai_core():
    drafts, rows = torch.arange(128 * 3).view(128, 3), torch.arange(128).flip(0)
    table = RequestState(128, 8, 8, 3, VOCAB_SIZE, NPU).draft_tokens
    index, values = rows.to(NPU), drafts.to(NPU)
    with card.watching() as launches:
        table[index] = values
    assert launches and card.faults(launches) == []
    assert torch.equal(table.cpu(), drafts.flip(0))
