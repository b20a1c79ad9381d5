"""What makes the replacements valid and quick on an accelerator.

They run here on meta tensors, which have no values: a host read, or a shape that depends on the
data, raises.
"""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor

from tests.ut.device.npu_wheel_source import runs_on_npu
from tests.ut.worker.kernels.cases import (
    CASES,
    NUM_SEEDS,
    VERIFY,
    WHOLE_SAMPLER,
    installed,
    scenario_for,
)
from tests.ut.worker.kernels.scenario import VOCAB_SIZE, Scenario

META = torch.device("meta")
HOST_FIELDS = {"cpu", "seq_lens_cpu_upper_bound"}


def on_meta(value):
    """A copy of `value` with every device tensor on the meta device. Host state keeps its data."""
    if isinstance(value, torch.Tensor):
        return value.to(META)
    if isinstance(value, torch.device):
        return META
    if type(value) in (list, tuple):
        return type(value)(map(on_meta, value))
    if type(value) is dict:
        return {key: on_meta(item) for key, item in value.items()}
    if not type(value).__module__.startswith("vllm."):
        return value
    clone = copy.copy(value)
    for field in getattr(value, "__slots__", None) or vars(value):
        is_unused_pool = isinstance(value, UvaBackedTensor) and field == "pool"
        if field not in HOST_FIELDS and not is_unused_pool:
            object.__setattr__(clone, field, on_meta(getattr(value, field)))
    return clone


class Trace(TorchDispatchMode):
    """Records each operation's name and the tensors that it returned."""

    def __init__(self):
        super().__init__()
        self.names, self.outputs = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            on_device = any(getattr(each, "is_meta", False) for each in tree_leaves(result))
            assert not on_device or runs_on_npu(operation), f"torch_npu lacks {operation}"
            self.names.append(operation.overloadpacket.__name__)
            self.outputs += [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        return result


class TracedCall:
    """Traces a call on meta copies of its arguments, then makes it so that the case can go on."""

    def __init__(self, name):
        self.target, self.trace = installed(name), Trace()
        self.calls_to_trace = 3  # a case's later calls differ only in values, which meta lacks

    def __call__(self, *args, **kwargs):
        if self.calls_to_trace:
            self.calls_to_trace -= 1
            meta_args, meta_kwargs = on_meta((args, kwargs))
            with self.trace:
                self.target(*meta_args, **meta_kwargs)
        return self.target(*args, **kwargs)

    def __getitem__(self, grid):
        return self


def trace_case(name, seed, num_reqs=8):
    call = TracedCall(name)
    CASES[name](scenario_for(name, seed, num_reqs), call)
    return call.trace


def trace_sampler(options):
    scenario, call = Scenario(0), TracedCall(WHOLE_SAMPLER)
    call(scenario.sampler(options), scenario.logits().half(), scenario.one_token_batch())
    return call.trace


@pytest.mark.parametrize("name", CASES)
def test_needs_no_host_read_or_missing_dtype_and_is_batched(name):
    traces = [trace_case(name, seed) for seed in range(NUM_SEEDS[name])]
    dtypes = {tensor.dtype for trace in traces for tensor in trace.outputs}
    assert dtypes and not dtypes & {torch.uint32, torch.uint64}
    # Only these cases ask for use_fp64_gumbel.
    assert (torch.float64 in dtypes) == name.endswith(
        ("gumbel_sample", "_sample_random", "_verify")
    )

    last_seed = NUM_SEEDS[name] - 1
    assert trace_case(name, last_seed, num_reqs=24).names == traces[last_seed].names


def test_greedy_sampling_passes_over_the_vocabulary_once():
    trace = trace_sampler([{"temperature": 0}])
    assert trace.names.count("argmax") == 1
    assert not [tensor for tensor in trace.outputs if VOCAB_SIZE in tensor.shape]


def test_greedy_verification_passes_over_the_vocabulary_once():
    trace = trace_case(VERIFY, seed=0)
    assert trace.names.count("argmax") == 1
    assert not [tensor for tensor in trace.outputs if VOCAB_SIZE in tensor.shape]


def test_top_k_orders_only_as_many_logits_as_the_batch_keeps():
    trace = trace_sampler([{"top_k": 7, "top_p": 0.5}, {"top_k": 3}, {"temperature": 0}, {}])
    ordered = {t.shape[1] for t in trace.outputs if t.dtype == torch.int64 and t.dim() == 2}
    assert max(ordered) == 7
