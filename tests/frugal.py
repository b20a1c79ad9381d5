"""Keeps vLLM from spending the few cores of a test machine on waiting and on importing.

`python -m tests.frugal serve ...` is `vllm serve ...` with these savings.
"""

import gc
import time
from functools import partial

_POLL_SECONDS = 0.002


def sleep_between_polls():
    """A rank that waits for its next step spins, and takes a core from one that computes."""
    from vllm.distributed.device_communicators import shm_broadcast

    shm_broadcast.sched_yield = partial(time.sleep, _POLL_SECONDS)


def inspect_models_in_this_process():
    """With an empty cache, vLLM would import itself again in a subprocess for each model class."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


def prepare_to_fork():
    """Import once what every forked rank needs."""
    import vllm.compilation.backends
    import vllm.model_executor.models.deepseek_mtp
    import vllm.model_executor.models.deepseek_v2
    import vllm.v1.engine.core
    import vllm.v1.executor.multiproc_executor  # noqa: F401

    import vllm_ascend_sfa.runner.worker  # noqa: F401

    sleep_between_polls()
    inspect_models_in_this_process()
    # Each rank collects garbage several times as it starts and ends, and takes seconds to go over
    # all these imports. So they are set aside, for good.
    gc.freeze()
    gc.unfreeze = lambda: None


if __name__ == "__main__":
    gc.disable()
    from vllm.entrypoints.cli.main import main

    prepare_to_fork()
    gc.enable()
    main()
