import gc
import os
from contextlib import suppress
from functools import cache

import pytest

from tests import dry_npu
from tests.stored import copy_of_model

# Keep servers and collectives on loopback, and keep vLLM from probing outside addresses.
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
# With a CUDA build of torch, merely looking for GPUs would stop vLLM from forking its workers.
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
if dry_npu.is_active():
    os.environ.update(dry_npu.STRICT_ENVIRONMENT)


def pytest_configure():
    # Tensors here are small, so OpenMP's threads would mostly spin while they wait for a core.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # gloo's thread spins on a lock if it wakes up and takes the core from the lock's holder. Under
    # this policy, which child processes inherit, a thread that wakes up waits for its turn.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing vLLM leaves little garbage, and looking for it would take a third of the time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(architecture, **recipe) -> the directory of that TinyModel, for this session."""
    from vllm_ascend_sfa.tools.tiny_model.model import TinyModel

    @cache
    def directory_of(model):
        return copy_of_model(model, tmp_path_factory.mktemp(model.architecture))

    return lambda *args, **recipe: directory_of(TinyModel(*args, **recipe))


@pytest.fixture(scope="session")
def make_config(checkpoint):
    """make_config(**engine_args) -> a real VllmConfig, by default of the tiny V3.2 in fp32."""
    from vllm import EngineArgs

    def make(model=None, **engine_args):
        defaults = {
            "dtype": "float32",
            "max_model_len": 2048,
            "max_num_seqs": 8,
            "max_num_batched_tokens": 512,
            "skip_tokenizer_init": True,
        }
        args = EngineArgs(model=str(model or checkpoint()), **defaults | engine_args)
        return args.create_engine_config()

    return make


@pytest.fixture(scope="module")
def one_rank(make_config, tmp_path_factory):
    """vLLM's process groups, over gloo, with this process as their only member."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state

    rendezvous = tmp_path_factory.mktemp("gloo") / "store"
    with set_current_vllm_config(make_config()):
        parallel_state.init_distributed_environment(1, 0, f"file://{rendezvous}", 0, "gloo")
        parallel_state.initialize_model_parallel()
    yield
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()
