"""The portable dispatch and combine over gloo, and when a deployment dispatches at all."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.dispatching import Step, check_eagerly_and_in_a_graph, on_ranks
from vllm_ascend_sfa.device.cpu.graph import CpuGraph
from vllm_ascend_sfa.dispatching import DispatchPlan, check_that_ranks_agree, dispatch_plan
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.ops.catalogue import portable_operators
from vllm_ascend_sfa.ops.dispatch import DISPATCH_AND_COMBINE
from vllm_ascend_sfa.ops.peers import Peers

V32 = Path(__file__).parents[3] / "examples/configs/deepseek-v3.2"


def serve(tokens_by_rank, rank):
    operator, peers = portable_operators()[DISPATCH_AND_COMBINE], Peers(dist.group.WORLD)
    for local_experts, int8 in ((1, False), (2, True), (5, False), (5, True)):
        step = Step(peers, local_experts, tokens_by_rank, int8, torch.device("cpu"))
        check_eagerly_and_in_a_graph(operator, step, CpuGraph({}))


def test_tokens_reach_their_experts_from_ranks_with_many_few_and_none():
    on_ranks(3, "gloo", partial(serve, [7, 0, 2]))


@pytest.fixture
def plan(make_config, monkeypatch):
    def make(chip, buffer=None, dp=32, tp=1, requests=32, **options):
        monkeypatch.delenv("HCCL_BUFFSIZE", raising=False)
        if buffer:
            monkeypatch.setenv("HCCL_BUFFSIZE", str(buffer))
        options = {"dtype": "bfloat16", "enable_expert_parallel": True} | options
        config = make_config(
            V32,
            load_format="dummy",
            hf_overrides={"quantization_config": None},
            data_parallel_size=dp,
            tensor_parallel_size=tp,
            distributed_executor_backend="mp",
            max_num_seqs=requests,
            max_num_batched_tokens=1024,
            **options,
        )
        return dispatch_plan(config, chip)

    return make


# By the vendor's formulas, a token takes 2 * (256 * 14848 + 8 * 14336) bytes, or 7.47 MB, on an A3
# or a 950, and 2 * 32 * 8 * 14336 bytes, or 7 MB, on an A2.
@pytest.mark.parametrize(
    ("chip", "options", "tokens", "buffer_mb", "notice"),
    [
        ("A3", {}, 32, 241, None),
        ("A3", {"dp": 8, "tp": 4, "requests": 30}, 8, 62, None),
        ("A3", {"requests": 128}, 68, 512, "HCCL_BUFFSIZE must be at least 958 to dispatch 128"),
        ("A3", {"requests": 128, "buffer": 2000}, 128, 958, None),
        ("A3", {"requests": 600, "buffer": 4000}, 512, 3826, "at most 512 tokens"),
        ("950", {}, 25, 200, "HCCL_BUFFSIZE must be at least 249 "),
        ("A2", {}, 28, 200, "HCCL_BUFFSIZE must be at least 228 "),
        ("A2", {"buffer": 228}, 32, 228, None),
        ("A2", {"buffer": 10}, 0, 0, "HCCL_BUFFSIZE must be at least 228 "),
        (None, {"requests": 600}, 600, 0, None),
        ("A3", {"enable_expert_parallel": False}, 0, 0, None),
        ("A3", {"dp": 1, "tp": 16}, 0, 0, None),
        ("A3", {"dp": 24}, 0, 0, "24 ranks cannot hold equal shares of 256 experts"),
        ("A3", {"dtype": "float32"}, 0, 0, "the dtype is torch.float32"),
        ("A3", {"additional_config": {"mc2_comm_alg": "hierarchy"}}, 0, 0, "SuperPoD"),
        (
            "A3",
            {"additional_config": {"portable_operators": ["dispatch_and_combine"]}},
            *(0, 0, "portable_operators names it"),
        ),
    ],
)
def test_how_many_tokens_a_rank_dispatches(plan, chip, options, tokens, buffer_mb, notice):
    found = plan(chip, **options)
    assert found[:2] == (tokens, buffer_mb)
    assert found.notice is None if notice is None else notice in found.notice


def agree(buffers, rank):
    os.environ["HCCL_BUFFSIZE"] = str(buffers[rank])
    plan = DispatchPlan(min(buffers[rank] // 7, 32), min(buffers[rank], 228))
    check_that_ranks_agree(plan, dist.group.WORLD)


def test_hosts_whose_buffers_give_different_limits_are_refused():
    on_ranks(2, "gloo", partial(agree, [300, 400]))
    with pytest.raises(ConfigurationError, match=r"HCCL_BUFFSIZE.*200 and 400 MB"):
        on_ranks(2, "gloo", partial(agree, [400, 200]))
