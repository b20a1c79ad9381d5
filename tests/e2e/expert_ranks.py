"""Looking at the experts' exchange: in an engine, or in one layer on ranks forked from here."""

import multiprocessing
import traceback
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model

from tests.e2e.probes import WorkerProbes
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.dispatching import connect_dispatcher
from vllm_ascend_sfa.layers import register_layers
from vllm_ascend_sfa.moe.block import MoEBlock
from vllm_ascend_sfa.operators import agree_on_operators
from vllm_ascend_sfa.runner.shims import install_shims

MOE_LAYER = 1
_PATIENCE = timedelta(seconds=120)


class WayProbes(WorkerProbes):
    def ways_taken(self):
        runner = self.model_runner
        models = torch.nn.ModuleList(filter(None, (runner.get_model(), runner.get_draft_model())))
        blocks = [each for each in models.modules() if isinstance(each, MoEBlock)]
        return dict(sum((each.ways_taken for each in blocks), Counter()))


def exchange(hint):
    """An engine's options for that hint, and for `ways_taken`."""
    return {
        "additional_config": {"expert_exchange": hint},
        "worker_extension_cls": "tests.e2e.expert_ranks.WayProbes",
    }


def ways_taken(llm):
    """The calls of layers in eager steps and captures, by way. All ranks must agree."""
    first, *others = llm.collective_rpc("ways_taken")
    assert others == [first] * len(others)
    return Counter(first)


def on_ranks(config, folder, work):
    """What `work()` returns on each rank of the layout of `config`."""
    context = multiprocessing.get_context("fork")
    size = config.parallel_config.world_size_across_dp
    ranks = [
        context.Process(target=_rank, args=(config, folder, work, rank, size))
        for rank in range(size)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    outcomes = [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(size)]
    errors = [error for error, _ in outcomes if error]
    assert not errors, "\n".join(errors)
    return [result for _, result in outcomes]


def _rank(config, folder, work, rank, size):
    try:
        store = f"file://{folder / 'store'}"
        dist.init_process_group("gloo", store, _PATIENCE, size, rank)
        install_shims(current_device())
        register_layers()
        with set_current_vllm_config(_as_this_rank(config)):
            parallel = config.parallel_config
            each = parallel.world_size
            parallel_state.init_distributed_environment(each, rank % each, store, rank, "gloo")
            parallel_state.initialize_model_parallel(
                parallel.tensor_parallel_size,
                prefill_context_model_parallel_size=parallel.prefill_context_parallel_size,
            )
        outcome = None, work()
        dist.barrier()
    except BaseException:
        outcome = f"rank {rank}: {traceback.format_exc()}", None
    torch.save(outcome, folder / f"{rank}.pt")


def _as_this_rank(config):
    parallel = config.parallel_config
    parallel.data_parallel_rank = dist.get_rank() // parallel.world_size
    return config


def load_experts(config):
    """This rank's `MoEBlock`."""
    with set_current_vllm_config(_as_this_rank(config)):
        agree_on_operators(config)
        connect_dispatcher(config)
        return get_model(vllm_config=config).model.layers[MOE_LAYER].mlp.experts


def holder():
    return dist.get_rank() // parallel_state.get_tp_group().world_size


@contextmanager
def step(config, tokens_by_holder, profiles=False):
    pcp = config.parallel_config.prefill_context_parallel_size
    counts = torch.tensor(tokens_by_holder[::pcp], dtype=torch.int32)
    metadata = None if profiles else {}
    with torch.inference_mode(), set_forward_context(metadata, config, max(counts), counts):
        yield


@torch.no_grad()
def favour(bias, experts):
    """Every token then picks these, and others only if they are too few."""
    bias.zero_()
    bias[list(experts)] = 10.0
