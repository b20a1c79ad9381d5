"""Whatever vLLM's worker-side code asks of an accelerator has an answer on CPU ranks.

Some of these calls are reached by one kind of request only, where a missing one ends the server.
"""

import ast
import re
from pathlib import Path

import torch
import vllm

from vllm_ascend_sfa.device.cpu import CpuDevice

ROOT = Path(vllm.__file__).parent
FILES = """
    distributed/parallel_state.py utils/torch_utils.py v1/executor/*.py v1/outputs.py v1/utils.py
    v1/structured_output/*.py v1/worker/dp_utils.py v1/worker/gpu/**/*.py v1/worker/gpu_worker.py
    v1/worker/iteration_timing.py v1/worker/utils.py v1/worker/worker_base.py v1/worker/workspace.py
"""
DEVICE_NAME = re.compile(r"torch\.((cuda|accelerator)\.[\w.]+|Stream|Event)")
WORK_WITHOUT_A_DEVICE = {"torch.accelerator.is_available", "torch.accelerator.empty_host_cache"}
UNREACHED = {
    "the plugin overrides it": {"gpu_worker.init_device", "cudagraph_utils.capture"},
    "only a CUDA platform gets there": {
        "gpu_worker._scoped_allocator_max_split",
        "torch_utils.current_stream",
    },
    "it needs the extensible cache, which needs CUDA's virtual memory": {
        "gpu_worker.initialize_from_config",
        "gpu_worker._compile_or_warm_up_model",
        "warmup._measure_sizing_step",
    },
    "micro-batching is refused": {"ubatch_utils.begin_capturable_run", "ubatch_utils.run_ubatch"},
}


def sources():
    return {file: file.read_text() for pattern in FILES.split() for file in ROOT.glob(pattern)}


def callers():
    """(name, module.function) for each call of a device's function."""
    for file, source in sources().items():
        for function in ast.walk(ast.parse(source)) if DEVICE_NAME.search(source) else ():
            for node in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
                if isinstance(node, ast.Call) and DEVICE_NAME.fullmatch(ast.unparse(node.func)):
                    yield ast.unparse(node.func), f"{file.stem}.{function.name}"


def test_every_call_is_answered_or_unreached():
    answered = CpuDevice().torch_replacements().keys() | WORK_WITHOUT_A_DEVICE
    unanswered = {caller for name, caller in callers() if name not in answered}
    assert unanswered == set().union(*UNREACHED.values())


def test_streams_and_events_lack_only_methods_that_are_unreached():
    lacking = set()
    for name in ("Event", "Stream"):
        real, ours = getattr(torch._C, name), CpuDevice().torch_replacements()[f"torch.{name}"]
        methods = {each for each in dir(real) if callable(getattr(real, each))}
        lacking |= {each for each in methods - set(dir(ours)) if each[0] != "_"}
    call = re.compile(rf"\.({'|'.join(lacking)})\(")
    users = {file.stem for file, source in sources().items() if call.search(source)}
    # vLLM times steps only on CUDA, and for adaptive verification, which is refused.
    assert users == {"iteration_timing", "async_utils"}
