"""Choosing the implementation of each operator.

Limits depend only on the model and the chip, so all ranks agree on them. Probes depend on the
device, so ranks compare their results first, and then all choose by the same ones.
"""

from collections.abc import Iterable, Mapping, Sequence

import torch

from vllm_ascend_sfa.cache.formats import FP8
from vllm_ascend_sfa.log import logger
from vllm_ascend_sfa.ops.ascend import ascend_implementation
from vllm_ascend_sfa.ops.ascend.limits import unsupported
from vllm_ascend_sfa.ops.contract import Implementation, Operators
from vllm_ascend_sfa.ops.portable import PORTABLE
from vllm_ascend_sfa.ops.probes import GraphFactory, ProbeResult, probe_operator
from vllm_ascend_sfa.ops.shapes import OperatorShapes

# An operator's name, and its `OperatorShapes.seen_by`.
Use = tuple[str, OperatorShapes]
# For each use that was probed: why it must stay portable, or None if it passed.
Findings = Mapping[Use, str | None]


def portable_operators() -> Operators:
    return Operators({name: _portable(name) for name in PORTABLE})


def choose_operator(
    name: str,
    shapes: OperatorShapes,
    chip: str | None,
    device: torch.device,
    forced: frozenset[str] = frozenset(),
    new_graph: GraphFactory | None = None,
    agreed: Findings | None = None,
) -> Implementation:
    """What serves `name`, with a warning if that is not the first choice.

    `forced` names stay portable. With `new_graph`, a probe must also pass in a captured graph. No
    probe runs for what the ranks have `agreed` on.
    """
    if chip is None:
        return _portable(name)
    use = name, shapes
    if name in forced:
        reason: str | None = "portable_operators names it"
    elif agreed is not None and use in agreed:
        reason = agreed[use]
    else:
        found = pool_findings([run_probes([use], chip, device, new_graph)])
        reason = found.get(use) or unsupported(name, shapes, chip)
    chosen = _portable(name, reason) if reason else ascend_implementation(name, shapes, chip)
    if chosen.reason:
        level = "is portable" if chosen.source == "portable" else "takes more launches"
        logger.warning("Operator %s %s: %s.", name, level, chosen.reason)
    return chosen


def run_probes(
    uses: Iterable[Use], chip: str, device: torch.device, new_graph: GraphFactory | None
) -> dict[Use, ProbeResult]:
    """Probe those that are within the chip's limits and yet in doubt."""
    return {
        (name, shapes): probe_operator(name, shapes, chip, device, new_graph)
        for name, shapes in uses
        if needs_probe(name, shapes, chip)
    }


def needs_probe(name: str, shapes: OperatorShapes, chip: str) -> bool:
    return _doubt(name, shapes) is not None and not unsupported(name, shapes, chip)


def pool_findings(by_rank: Sequence[Mapping[Use, ProbeResult]]) -> Findings:
    """A probe that has failed on any rank has failed for all."""
    findings: dict[Use, str | None] = {use: None for results in by_rank for use in results}
    for use in findings:
        failed = [rank for rank, own in enumerate(by_rank) if use in own and not own[use].passed]
        if failed:
            where = f" on rank {failed[0]}" if len(by_rank) > 1 else ""
            others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
            detail = by_rank[failed[0]][use].detail
            findings[use] = f"the {_doubt(*use)} probe failed{where}{others} ({detail})"
    return findings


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
