"""The runner's replacements through torch_npu: the CPU's results, only AI Core kernels, no wait.

Each call of each case is made twice, on the CPU and on a copy of its arguments on the NPU.
"""

import copy
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker
from vllm.v1.worker.gpu.states import RequestState

from tests.dry_npu import card
from tests.ut.runner.replacements.cases import (
    CASES,
    NUM_SEEDS,
    VERIFY,
    WHOLE_SAMPLER,
    assert_same,
    installed,
    scenario_for,
)
from tests.ut.runner.replacements.scenario import VOCAB_SIZE, Scenario, int32
from vllm_ascend_sfa.ops.sampling.noise import acceptance_noise, gumbel_noise
from vllm_ascend_sfa.runner import extensions
from vllm_ascend_sfa.runner.replacements import register_runner_kernels
from vllm_ascend_sfa.runner.sampling.bit_sets import pack_bits

NPU = torch.device("npu")
SHARED_FIELDS = {"cpu", "np"}  # Two views of one host buffer, which both calls fill alike.
HOST_FIELDS = {"seq_lens_cpu_upper_bound", "in_progress_prompt_logprobs", "token_id_scores"}


@pytest.fixture(autouse=True)
def _scenarios_on_the_cpu(monkeypatch):
    register_runner_kernels()
    monkeypatch.setattr(current_platform, "device_type", "cpu")
    monkeypatch.setattr("vllm.v1.worker.gpu.buffer_utils.is_uva_available", lambda: False)


@pytest.fixture(scope="module", autouse=True)
def _constants_uploaded():
    """Their first use waits for the device, once in a process."""
    numbers = torch.zeros(1, dtype=torch.int64).to(NPU)
    for vocab_size in (VOCAB_SIZE, 1100):
        pack_bits(gumbel_noise(numbers, numbers, vocab_size, use_fp64=False) > 0)
    acceptance_noise(numbers, numbers)


class NoHostReads(TorchFunctionMode):
    """torch_npu's debug mode sees a blocking `copy_`, and not these."""

    READS = ("cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__index__", "__float__")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in self.READS and args[0].device.type == "npu":
            raise RuntimeError(f"{func.__name__} is a synchronizing operation")
        return func(*args, **(kwargs or {}))


@contextmanager
def never_waiting():
    torch.npu.set_sync_debug_mode("error")
    try:
        with NoHostReads():
            yield
    finally:
        torch.npu.set_sync_debug_mode("default")


def fields_of(value):
    if not type(value).__module__.startswith("vllm."):
        return {}
    return {name: getattr(value, name) for name in getattr(value, "__slots__", None) or vars(value)}


def on_npu(value, is_host=False):
    """A deep copy with every device tensor on the NPU."""
    if isinstance(value, torch.Tensor):
        if is_host or value.dtype == torch.uint64:  # Tables of addresses are for Triton alone.
            return value.clone().pin_memory() if value.is_pinned() else value.clone()
        return value.to(NPU)
    if isinstance(value, torch.device):
        return NPU
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(on_npu(item, is_host) for item in value)
    if isinstance(value, dict):
        return {key: on_npu(item, is_host) for key, item in value.items()}
    clone = copy.copy(value)
    for name, field in fields_of(value).items():
        if name not in SHARED_FIELDS:
            object.__setattr__(clone, name, on_npu(field, is_host or name in HOST_FIELDS))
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
            npu_args, npu_kwargs = on_npu((args, kwargs))
            with card.watching() as launches, never_waiting():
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


@pytest.mark.parametrize("read", [bool, torch.Tensor.item, torch.Tensor.cpu])
def test_a_host_read_would_fail_those_tests(read):
    number = torch.ones(1).to(NPU)
    with pytest.raises(RuntimeError, match="synchroniz"), never_waiting():
        read(number)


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


def test_pcp_clears_the_positions_of_its_padding_on_the_ai_core():
    positions, is_padding = torch.arange(1, 6).to(NPU), (torch.arange(4) > 1).to(NPU)
    with card.watching() as launches:
        extensions.partition_batch(lambda: positions[:4].masked_fill_(is_padding, 0))
    assert card.faults(launches) == []
    assert positions.tolist() == [1, 2, 0, 0, 5]


def test_one_decode_does_not_pass_over_the_whole_token_buffer():
    whole = InputBuffers(4, 1000, NPU)
    runner, step = SimpleNamespace(input_buffers=whole), SimpleNamespace(num_tokens=1)
    batch = on_npu((torch.tensor([1]), int32([0, 1]), int32([0, 70])))

    def prepare(runner, *_):
        buffers = runner.input_buffers
        installed("input_batch.prepare_pos_seq_lens")(*batch, buffers.positions, buffers.seq_lens)

    with card.watching() as launches:
        extensions.prepare_inputs(prepare, runner, None, step, SimpleNamespace(num_tokens=2))
    assert launches and kernels_over(launches, 1000) == []
    assert runner.input_buffers is whole and whole.positions[:2].tolist() == [70, 0]


def test_masked_token_ids_are_cleared_on_the_ai_core():
    """This is vLLM's own line for --masked-token-ids, which has needed no replacement."""
    logits, masked = on_npu((torch.ones(2, 4).bfloat16(), torch.tensor([1, 3])))
    with card.watching() as launches:
        logits.index_fill_(-1, masked, -torch.inf)
    assert card.faults(launches) == []
    assert logits.tolist() == [[1, -torch.inf] * 2] * 2
