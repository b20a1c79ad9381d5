"""vllm-ascend on the dry NPU, with its own C++ extension. Import this before vLLM.

Its Triton kernels are not compiled: each call counts as one launch.
"""

import ctypes
import json
import re
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

# These need a card, or another torch, and the traced models call none of them.
_ABSENT = "acl", "fla_npu", "triton.language.extra.cann", "torchvision._meta_registrations"


class _AbsentPackages:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_absent = any(name == each or name.startswith(f"{each}.") for each in _ABSENT)
        return ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec: ModuleSpec) -> MagicMock:
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module: MagicMock) -> None:
        pass


sys.meta_path.insert(0, _AbsentPackages())
# These belong to the CUDA build of torch that the environment has.
sys.modules.update(dict.fromkeys(("vllm.cumem_allocator", "torchaudio", "torchcodec")))

import torch
import triton
import triton.backends

from benchmarks.tracing.marks import MarksSteps, note, runtime


def _launch(kernel: Any, *args: Any, warmup: bool = False, **kwargs: Any) -> None:
    if warmup:
        return
    operands = []
    for name, value in (dict(zip(kernel.arg_names, args, strict=False)) | kwargs).items():
        if isinstance(value, torch.Tensor) and value.numel():
            is_stored = "out" in name or re.search(rf"tl\.store\(\s*{name}\b", kernel.src)
            dtype = str(value.dtype).removeprefix("torch.")
            operands.append(
                ["changed" if is_stored else "read", dtype, value.shape, value.stride()]
            )
    stream = ctypes.c_ssize_t(torch.npu.current_stream().npu_stream)
    runtime.dry_launch_foreign(f"triton:{kernel.__name__}".encode(), stream)
    runtime.dry_take_launches()  # or the next operation would describe this one
    note(f"details {json.dumps([[kernel.__module__], [operands]])}")


def _pose_as_triton_ascend() -> None:
    driver = MagicMock()
    driver.utils.get_device_properties.return_value = {"num_aicore": 24, "num_vectorcore": 48}
    target = SimpleNamespace(backend="npu", arch="Ascend910_9391", warp_size=0)
    driver.get_current_target.return_value = target
    triton.backends.backends.clear()
    triton.backends.backends["ascend"] = SimpleNamespace(driver=driver, compiler=MagicMock())
    triton.runtime.driver.set_active(driver)
    for wrapper in (triton.runtime.Autotuner, triton.runtime.Heuristics):
        wrapper.run = lambda self, *args, **kwargs: self.fn.run(*args, **kwargs)
    triton.runtime.JITFunction.run = _launch
    triton.runtime.JITFunction.cache_key = property(lambda kernel: kernel.__name__)


def _count_even_routing(experts: torch.Tensor, bins: int, **limits: int) -> torch.Tensor:
    """No kernel has chosen experts, and its prefill fails on a rank that is sent no token."""
    even = torch.arange(experts.numel(), dtype=experts.dtype, device="cpu") % bins
    ctypes.memmove(experts.data_ptr(), even.data_ptr(), even.nbytes)
    return _histc(experts, bins, **limits)


_histc, torch.histc = torch.histc, _count_even_routing
_pose_as_triton_ascend()

from vllm.model_executor.models import registry

# A new interpreter would have none of the above.
registry._run_in_subprocess = lambda inspect: inspect()

ARGUMENTS = {
    "kv_cache_dtype": "int8",
    "attention_config": {"indexer_kv_dtype": "int8"},
    "additional_config": {"enable_cpu_binding": False},
}


def __getattr__(name: str) -> type:
    """Its worker can be imported only once it has patched vLLM."""
    if name != "Worker":
        raise AttributeError(name)
    from vllm_ascend.worker import worker

    # ATB is a library of the vendor's that these models do not call.
    worker._register_atb_extensions = lambda: None

    class Worker(MarksSteps, worker.NPUWorker):
        def _warm_up_atb(self) -> None:
            pass

    return Worker
