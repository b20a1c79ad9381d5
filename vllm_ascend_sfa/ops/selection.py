"""Choosing the implementation of each operator.

Limits depend only on the model and the chip, so all ranks agree on them. Ranks may disagree on a
probe, and stay correct: both implementations keep one contract, and neither communicates.
"""

import torch

from vllm_ascend_sfa.log import logger
from vllm_ascend_sfa.ops.ascend import ascend_implementation
from vllm_ascend_sfa.ops.ascend.limits import unsupported
from vllm_ascend_sfa.ops.contract import Implementation, Operators
from vllm_ascend_sfa.ops.portable import PORTABLE
from vllm_ascend_sfa.ops.probes import GraphFactory, probe_operator
from vllm_ascend_sfa.ops.shapes import OperatorShapes

__all__ = ["OperatorShapes", "choose_operators", "portable_operators"]

# These must show that they work. The vendor documents the log-sum-exp for training only, and the
# 4-bit product only with a scale for every 256 inputs.
_PROBED = {
    "partial_attention": "log-sum-exp",
    "partial_attention_c8": "log-sum-exp",
    "run_experts_w4a8": "per-channel scale",
}


def portable_operators() -> Operators:
    return Operators({name: _portable(name) for name in PORTABLE})


def choose_operators(
    shapes: OperatorShapes,
    chip: str | None,
    device: torch.device,
    forced: frozenset[str] = frozenset(),
    new_graph: GraphFactory | None = None,
) -> Operators:
    """The operators that `shapes` uses, with a warning for each that is not the first choice.

    `forced` names stay portable. With `new_graph`, a probe must also pass in a captured graph.
    """
    if chip is None:
        return Operators({name: _portable(name) for name in shapes.used_operators})
    chosen = {}
    for name in shapes.used_operators:
        if name in forced:
            chosen[name] = _portable(name, "portable_operators names it")
        else:
            chosen[name] = _best(name, shapes, chip, device, new_graph)
        if reason := chosen[name].reason:
            level = "is portable" if chosen[name].source == "portable" else "takes more launches"
            logger.warning("Operator %s %s: %s.", name, level, reason)
    return Operators(chosen)


def _best(
    name: str,
    shapes: OperatorShapes,
    chip: str,
    device: torch.device,
    new_graph: GraphFactory | None,
) -> Implementation:
    if reason := unsupported(name, shapes, chip):
        return _portable(name, reason)
    if name in _PROBED:
        result = probe_operator(name, shapes, chip, device, new_graph)
        if not result.passed:
            return _portable(name, f"the {_PROBED[name]} probe failed ({result.detail})")
    return ascend_implementation(name)


def _portable(name: str, reason: str = "") -> Implementation:
    return Implementation("portable", PORTABLE[name], reason)
