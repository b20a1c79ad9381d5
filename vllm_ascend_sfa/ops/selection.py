"""Choosing the implementation of each operator.

Limits depend only on the model and the chip, so all ranks agree on them. Ranks may disagree on a
probe, and stay correct: both implementations keep one contract, and neither communicates.
"""

import torch

from vllm_ascend_sfa.cache.formats import FP8
from vllm_ascend_sfa.log import logger
from vllm_ascend_sfa.ops.ascend import ascend_implementation
from vllm_ascend_sfa.ops.ascend.limits import unsupported
from vllm_ascend_sfa.ops.contract import Implementation, Operators
from vllm_ascend_sfa.ops.portable import PORTABLE
from vllm_ascend_sfa.ops.probes import GraphFactory, probe_operator
from vllm_ascend_sfa.ops.shapes import OperatorShapes


def portable_operators() -> Operators:
    return Operators({name: _portable(name) for name in PORTABLE})


def choose_operator(
    name: str,
    shapes: OperatorShapes,
    chip: str | None,
    device: torch.device,
    forced: frozenset[str] = frozenset(),
    new_graph: GraphFactory | None = None,
) -> Implementation:
    """What serves `name`, with a warning if that is not the first choice.

    `forced` names stay portable. With `new_graph`, a probe must also pass in a captured graph.
    """
    if chip is None:
        return _portable(name)
    if name in forced:
        chosen = _portable(name, "portable_operators names it")
    else:
        chosen = _best(name, shapes, chip, device, new_graph)
    if chosen.reason:
        level = "is portable" if chosen.source == "portable" else "takes more launches"
        logger.warning("Operator %s %s: %s.", name, level, chosen.reason)
    return chosen


def _best(
    name: str,
    shapes: OperatorShapes,
    chip: str,
    device: torch.device,
    new_graph: GraphFactory | None,
) -> Implementation:
    if reason := unsupported(name, shapes, chip):
        return _portable(name, reason)
    if doubt := _doubt(name, shapes):
        result = probe_operator(name, shapes, chip, device, new_graph)
        if not result.passed:
            return _portable(name, f"the {doubt} probe failed ({result.detail})")
    return ascend_implementation(name, shapes)


def _doubt(name: str, shapes: OperatorShapes) -> str | None:
    """What an operator must show on the device before it is trusted."""
    if name.startswith("partial_attention"):
        return "log-sum-exp"  # documented for training only
    if name == "run_experts_w4a8":
        return "per-channel scale"  # documented only with a scale for every 256 inputs
    if name.startswith("sparse_attention") and shapes.windowed:
        return "window"  # a kernel on 950 has been reported to count a short row's padding
    if shapes.c8_dtype(name) == FP8:
        return "fp8"  # in CANN's documents, but not in all of torch_npu's
    return None


def _portable(name: str, reason: str = "") -> Implementation:
    return Implementation("portable", PORTABLE[name], reason)
