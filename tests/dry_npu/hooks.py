"""Connecting the runtime's calls into Python, and the shadow, to a process."""

import os
import sys
import threading
import time
import traceback

import torch
import torch_npu

from tests.dry_npu import ascendc, communicators, judge
from tests.dry_npu.graphs import graphs
from tests.dry_npu.runtime import CardError, Hook, runtime
from tests.dry_npu.shadow import Shadow


@Hook
def _hook(event, first, second, text):
    """An exception cannot cross the runtime, so it becomes one of CANN's errors."""
    try:
        if event == b"judge":
            judge.admit(first, text)
        else:
            getattr(graphs, event.decode())(first, second)
    except CardError as error:
        return runtime.dry_fail(str(error).encode())
    except BaseException:
        return runtime.dry_fail(traceback.format_exc().encode())
    return 0


def install():
    runtime.dry_set_hook(_hook)
    shadow = Shadow()

    def shadow_new_thread(*_):
        sys.setprofile(None)
        torch._C._push_on_torch_dispatch_stack(shadow)

    torch._C._push_on_torch_dispatch_stack(shadow)
    threading.setprofile(shadow_new_thread)
    # torch switches every mode off while it prints a tensor.
    describe = torch._tensor_str._str_intern

    def describe_with_values(*args, **kwargs):
        with shadow:
            return describe(*args, **kwargs)

    torch._tensor_str._str_intern = describe_with_values
    torch.distributed.batch_isend_irecv = communicators.with_values(
        torch.distributed.batch_isend_irecv
    )
    # vLLM's processes spin while they wait for a card, whose work here needs the same cores.
    os.sched_yield = lambda: time.sleep(5e-4)
    # Not before a device is used, so that a test can fork one engine with them and one without.
    torch_npu.npu._lazy_call(_load_kernels)


def _load_kernels():
    if "DRY_NPU_NO_KERNELS" not in os.environ and os.environ["DRY_NPU_BINDING"]:
        ascendc.load_binding()
