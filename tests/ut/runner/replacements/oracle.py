"""Run every case on vLLM's Triton kernels, then on the replacements with Triton present.

Triton chooses its interpreter when it is imported, so this is a program of its own:
`TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= VLLM_PLUGINS= python -m <this module> OUTPUT`.
"""

import gc
import os
import sys

import numpy as np
import torch
import triton.language as tl
import vllm.platforms
from triton.language.extra import libdevice
from triton.runtime import interpreter


class HostPlatform(vllm.platforms.Platform):
    """The least that an out-of-tree platform defines, so that the oracle owes nothing to ours."""

    _enum = vllm.platforms.PlatformEnum.OOT
    device_name = device_type = "cpu"

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 1

    @classmethod
    def import_kernels(cls):
        pass


def complete_interpreter():
    """Fill the gaps that keep the interpreter from running vLLM's kernels unchanged."""
    libdevice.isnan = lambda values: values != values
    libdevice.log1p = lambda values: tl.log(1 + values.to(tl.float64)).to(values.dtype)
    patch_language = interpreter._patch_lang_core

    def patch_with_tensor_ranges(language, scope):
        # The compiler's loop variables are tensors, and the top-k/top-p kernel relies on it.
        patch_language(language, scope)
        scope.set_attr(language, "range", tensor_range)

    def tensor_range(*bounds, **_):
        return (tl.full((), index, tl.int32) for index in range(*bounds))

    interpreter._patch_lang_core = patch_with_tensor_ranges


def speed_up_helper_calls():
    """Patch `triton.language.core` once, where the interpreter does so at every helper call."""

    def call(helper, *args, **kwargs):
        return helper.rewrite()(*args, **kwargs)

    interpreter._patch_lang(tl.zeros.fn)
    interpreter.InterpretedFunction.__call__ = call


def record_launches():
    launches = set()
    launch = interpreter.GridExecutor.__call__

    def recorded(executor, *args, **kwargs):
        launches.add(executor.fn.__name__)
        return launch(executor, *args, **kwargs)

    interpreter.GridExecutor.__call__ = recorded
    return launches


def main(output_path):
    vllm.platforms.current_platform = HostPlatform()
    from vllm.triton_utils import HAS_TRITON

    from tests.ut.runner.replacements.cases import CASES, run_case
    from vllm_ascend_sfa.runner.replacements import register_runner_kernels

    assert HAS_TRITON
    np.seterr(all="ignore")
    complete_interpreter()
    speed_up_helper_calls()
    launches = record_launches()

    def run_all():
        launches.clear()
        return {name: run_case(name) for name in CASES}, sorted(launches)

    before = run_all()
    register_runner_kernels()
    torch.save({"vllm": before, "replaced": run_all()}, output_path)


if __name__ == "__main__":
    # Collecting and tearing down vLLM's modules would take longer than most of the cases.
    gc.disable()
    torch.set_num_threads(1)
    main(sys.argv[1])
    os._exit(0)
