"""Small shapes, and the vendor calls that the adapters make on them."""

from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_ascend_sfa.cache.formats import FP8
from vllm_ascend_sfa.ops.contract import Operators, Routing
from vllm_ascend_sfa.ops.probe_cases import probe_cases
from vllm_ascend_sfa.ops.selection import choose_operator
from vllm_ascend_sfa.ops.shapes import OperatorShapes

CPU = torch.device("cpu")
SMALL = replace(
    OperatorShapes.typical(),
    hidden_size=64,
    heads=2,
    dcp_heads=4,
    indexer_heads=8,
    top_k=24,
    block_size=16,
    num_experts=16,
    local_experts=16,
    expert_width=64,
    routing=Routing(top_k=4, num_groups=4, top_groups=2, renormalise=True),
)
SMALL_FP8 = replace(SMALL, main_c8=FP8, indexer_c8=FP8)
C8_OPERATORS = [name for name in SMALL.used_operators if name.endswith("_c8")]


def choose_operators(shapes, chip, **options):
    names = shapes.used_operators
    return Operators({name: choose_operator(name, shapes, chip, CPU, **options) for name in names})


def arguments_of(name, shapes=SMALL):
    return list(probe_cases(name, shapes, CPU)[-1].arguments)


class VendorCalls(TorchDispatchMode):
    """Records (operator, arguments by name, result) for each call into `torch.ops.npu`."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace == "npu":
            names = [parameter.name for parameter in func._schema.arguments]
            self.calls.append((func, dict(zip(names, args, strict=False), **kwargs or {}), result))
        return result
