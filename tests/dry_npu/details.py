"""`--details`: the operands that each launch reads and writes, and the Python that asked for it.

CANN's arguments do not tell results from inputs, so their addresses are compared with the tensors
of the torch operation.
"""

import json
import os
import sys

from torch import Tensor

from tests.dry_npu.calls import Operand
from tests.dry_npu.host_views import span_bytes
from tests.dry_npu.judge import parse_operand
from tests.dry_npu.runtime import runtime

WANTED = "DRY_NPU_DETAILS" in os.environ
_CALLERS = 4


def describe_launches(inputs: list[Tensor], changed: list[Tensor], results: list[Tensor]) -> None:
    """Add a note about the launches and copies that one operation has just made."""
    sources = [_span(each) for each in inputs]
    targets = [_span(each) for each in changed if each.is_npu]
    made = set()

    def role(address: int) -> str:
        if any(address in span for span in targets):
            return "changed"
        if address in made or any(address in span for span in sources):
            return "read"
        made.add(address)
        return "written"

    launches = []
    for tensors in json.loads(runtime.dry_take_launches())[:-1]:
        operands = [(parse_operand(*tensor[1:]), address) for tensor, address in tensors[:-1]]
        # An AscendC kernel gets bare addresses.
        operands = dict.fromkeys(operands or _operands_of(inputs, results))
        launches.append([(role(address), *operand) for operand, address in operands])
    runtime.dry_note(b"details " + json.dumps([_callers(), launches]).encode())


def _span(tensor: Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + span_bytes(tensor))


def _operands_of(inputs: list[Tensor], results: list[Tensor]) -> list[tuple[Operand, int]]:
    return [
        (Operand(str(t.dtype).removeprefix("torch."), tuple(t.shape), t.stride()), t.data_ptr())
        for t in (*inputs, *results)
        if t.is_npu and t.numel()
    ]


def _callers() -> list[str]:
    """The innermost lines of vLLM and its plugins."""
    found, frame = [], sys._getframe()
    while frame and len(found) < _CALLERS:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("vllm"):
            found.append(f"{module}:{frame.f_lineno}")
        frame = frame.f_back
    return found
