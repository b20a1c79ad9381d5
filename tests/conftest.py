import gc
import os
from functools import cache

import pytest

# Keep servers and collectives on loopback, and keep vLLM from probing outside addresses.
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
# With a CUDA build of torch, merely looking for GPUs would stop vLLM from forking its workers.
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"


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
    """checkpoint(architecture, **recipe) -> the directory of that TinyModel, written once."""
    from vllm_ascend_sfa.accuracy.tiny_model import TinyModel

    @cache
    def write(model):
        return model.write(tmp_path_factory.mktemp(model.architecture))

    return lambda *args, **recipe: write(TinyModel(*args, **recipe))
