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


@pytest.fixture(scope="session")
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
