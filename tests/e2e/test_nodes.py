"""Two nodes on loopback, through vLLM's multiprocess executor."""

import multiprocessing

import psutil
import pytest
from vllm import EngineArgs
from vllm.utils.system_utils import get_mp_context
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from tests.e2e.engines import (
    ON_CPU,
    assert_matches_transformers,
    engine,
    engine_args,
    layout,
    replays,
)
from vllm_ascend_sfa.tools.processes import free_port


def _serve_headless(model, args):
    """What `vllm serve --headless --node-rank 1` runs."""
    config = EngineArgs(model=str(model), **args).create_engine_config(headless=True)
    MultiprocExecutor(config, monitor_workers=False).start_worker_monitor(inline=True)


def test_dcp_spans_two_nodes(checkpoint):
    cluster = {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": free_port()}
    shared = layout(tp=2, dcp=2, ep=True) | cluster | {"distributed_executor_backend": "mp"}
    model, second_args = checkpoint(), engine_args(**shared, node_rank=1)
    # A child that is forked beside OpenMP's threads hangs. vLLM's context ends them first.
    context = get_mp_context() if ON_CPU else multiprocessing.get_context("spawn")
    second = context.Process(target=_serve_headless, args=(model, second_args))
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("ASCEND_RT_VISIBLE_DEVICES", "1")  # the first node takes card 0
        second.start()
    try:
        with engine(model, **shared, node_rank=0) as llm:
            assert_matches_transformers(llm)
            assert len(llm.collective_rpc("sfa_report")) == 2
            assert replays(llm) > 0
    finally:
        if second.is_alive():
            for process in psutil.Process(second.pid).children(recursive=True):
                process.kill()
            second.kill()
        second.join()
