import gc
import sys

import pytest

ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV32MTPModel")


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """These tests run many tiny operations, for which threads only wait on each other."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session", autouse=True)
def models_inspected_in_this_process():
    """With an empty cache, vLLM would import itself again in a subprocess for each of them."""
    if "vllm" in sys.modules:
        from vllm import ModelRegistry

        for name in ARCHITECTURES:
            ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


@pytest.fixture(scope="module", autouse=True)
def imports_left_out_of_garbage_collection():
    """One pass over vLLM's objects takes a second, and its loader asks for several."""
    gc.freeze()
