"""A rank of the doctor's HCCL test with a planted fault. Its process need not import vLLM."""

import torch.distributed as dist

from vllm_ascend_sfa.device.npu.graph import NpuGraph
from vllm_ascend_sfa.tools.doctor import collectives


def faulty_rank(fault, rank, *arguments):
    if fault == "exchange" and rank == 1:
        sound = dist.all_to_all_single
        dist.all_to_all_single = lambda received, sent: sound(received, sent.flip(0))
    if fault == "replay":
        NpuGraph.replay = lambda graph, updates: None
    collectives.run_rank(rank, *arguments)
