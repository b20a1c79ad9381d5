import pytest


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
