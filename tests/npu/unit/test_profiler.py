"""vLLM's profiler options, as torch_npu's own files report them."""

import json
import re

import pytest
import torch
from vllm.config import ProfilerConfig

from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.errors import ConfigurationError


def new_profiler(folder, **options):
    config = {"profiler": "torch", "torch_profiler_dir": str(folder)} | options
    return current_device().new_profiler(ProfilerConfig(**config), 0)


def record(folder, overrides=None, **options):
    """Six steps. Returns those in the trace, and the options that torch_npu has noted."""
    profiler, x = new_profiler(folder, **options), torch.ones(4, device="npu")
    profiler.set_output_name("rank0")
    profiler.set_profiler_kwargs(overrides)
    profiler.start()
    for step in range(6):
        profiler.step()
        with profiler.annotate_context_manager(f"step_{step}"):
            x + x
    profiler.stop()
    (trace,) = folder.glob("rank0_*_ascend_pt")
    (summary,) = trace.glob("profiler_info*.json")
    ranges = b"".join(file.read_bytes() for file in trace.glob("FRAMEWORK/torch.op_range"))
    steps = sorted(map(int, re.findall(rb"step_(\d)", ranges)))
    return steps, json.loads(summary.read_text())["config"]["common_config"]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [0, 1, 2, 3, 4, 5]),
        ({"delay_iterations": 2, "max_iterations": 3}, [1, 2, 3]),
        # As in vLLM, starting the profiler takes the first step of its schedule.
        ({"wait_iterations": 2, "warmup_iterations": 1, "active_iterations": 2}, [2, 3]),
        ({"warmup_iterations": 3, "max_iterations": 1}, [2]),
        ({"torch_profiler_activities": ["PrivateUse1"]}, []),
    ],
)
def test_which_steps_are_recorded(tmp_path, options, steps):
    assert record(tmp_path, torch_profiler_with_stack=False, **options)[0] == steps


SWITCHES = {
    "torch_profiler_with_stack": "with_stack",
    "torch_profiler_record_shapes": "record_shapes",
    "torch_profiler_with_memory": "profile_memory",
    "torch_profiler_with_flops": "with_flops",
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_reaches_torch_npu(tmp_path, switch):
    _, noted = record(tmp_path, **{each: each == switch for each in SWITCHES})
    assert [name for name in SWITCHES.values() if noted[name]] == [SWITCHES[switch]]


def test_a_session_may_override_the_options(tmp_path):
    _, noted = record(tmp_path, {"with_stack": False, "with_modules": True})
    assert (noted["with_stack"], noted["with_modules"]) == (False, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"torch_profiler_activities": ["CPU", "CUDA"]}, "no CUDA activity"),
        ({"torch_profiler_dir": "s3://bucket/traces"}, "cannot write to a URI"),
    ],
)
def test_what_an_npu_cannot_record_is_refused(tmp_path, options, message):
    with pytest.raises(ConfigurationError, match=message):
        new_profiler(tmp_path, **options)
