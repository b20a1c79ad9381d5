"""Running a candidate against the portable one, on the device at hand."""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from vllm_ascend_sfa.cache.formats import FP8
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.ops.cases import ProbeCase
from vllm_ascend_sfa.ops.catalogue import portable_operators
from vllm_ascend_sfa.ops.operator import Candidate, Operator
from vllm_ascend_sfa.ops.peers import ALONE, Peers
from vllm_ascend_sfa.ops.shapes import OperatorShapes


class Graph(Protocol):
    def capture(self) -> AbstractContextManager[None]: ...

    def replay(self, updates: Sequence[Any]) -> None: ...


GraphFactory = Callable[[], Graph]

_PORTABLE_STAGE = "the portable operator: "


@dataclass(frozen=True)
class ProbeResult:
    """Each time is that of one warm call, or None if the probe did not get that far."""

    passed: bool
    detail: str
    ascend_seconds: float | None = None
    portable_seconds: float | None = None
    loaded: bool = True
    portable_failed: bool = False


def load_candidate(candidate: Candidate[..., Any]) -> ProbeResult:
    problem = candidate.load()
    return ProbeResult(not problem, problem or "", loaded=not problem)


def probe_candidate(
    operator: Operator[..., Any],
    candidate: Candidate[..., Any],
    shapes: OperatorShapes,
    device: torch.device,
    new_graph: GraphFactory | None = None,
    peers: Peers = ALONE,
) -> ProbeResult:
    """Compare it with the portable operator eagerly and then, given `new_graph`, in a replay.

    Raises only if the attempt has left the device unable to compute.
    """
    if not (loading := load_candidate(candidate)).passed:
        return loading
    return _probe(operator, candidate, shapes, device, device, new_graph, peers)


def probe_portable(
    operator: Operator[..., Any],
    shapes: OperatorShapes,
    device: torch.device,
    new_graph: GraphFactory | None = None,
) -> ProbeResult:
    """The same for the portable operator on `device`, against itself on the host."""
    host = torch.device("cpu")
    result = _probe(operator, operator.candidates[-1], shapes, device, host, new_graph)
    detail = "" if result.passed else _PORTABLE_STAGE + result.detail.removeprefix(_PORTABLE_STAGE)
    return ProbeResult(
        result.passed,
        detail,
        portable_seconds=result.ascend_seconds,
        portable_failed=not result.passed,
    )


@torch.inference_mode()
def _probe(
    operator: Operator[..., Any],
    candidate: Candidate[..., Any],
    shapes: OperatorShapes,
    device: torch.device,
    reference_device: torch.device,
    new_graph: GraphFactory | None,
    peers: Peers = ALONE,
) -> ProbeResult:
    name, portable = operator.name, portable_operators()
    tested = candidate.bind(portable)
    seconds = reference_seconds = problem = None
    stage = ""
    try:
        # Some operators write into their arguments, so each side gets its own.
        cases = (operator.probe_cases(shapes, each, peers) for each in (device, reference_device))
        for case, twin in zip(*cases, strict=True):
            stage = _PORTABLE_STAGE
            expected, reference_seconds = _run(portable[operator], twin, reference_device)
            stage = ""
            case = case.prepared(candidate.prepare)
            actual, seconds = _run(tested, case, device)
            problem = problem or case.disagreement(actual, expected)
            # Other ranks may have found nothing wrong, and would wait for this one.
            if new_graph is not None and (not problem or candidate.communicates):
                stage = "in a graph: "
                in_replay = case.disagreement(_replay(tested, case, new_graph()), expected)
                problem = problem or (in_replay and stage + in_replay)
            if problem and not candidate.communicates:
                break
    except Exception as error:
        problem = f"{stage}{type(error).__name__}: {' '.join(str(error).split())}"
        if not _still_computes(device):
            raise ConfigurationError(
                f"Operator {name}",
                f"the NPU computes nothing since its probe failed ({problem})",
                f'Add "{name}" to portable_operators in --additional-config, which skips the probe',
            ) from error
    portable_failed = stage == _PORTABLE_STAGE
    return ProbeResult(
        not problem, problem or "", seconds, reference_seconds, portable_failed=portable_failed
    )


def _still_computes(device: torch.device) -> bool:
    """torch_npu raises an error of its launch thread once, and then drops every launch quietly."""
    # Memory may still hold the sum of an earlier check, so the terms are new.
    terms = [secrets.randbelow(2**20) for _ in range(8)]
    try:
        return torch.tensor(terms, dtype=torch.float32, device=device).sum().item() == sum(terms)
    except RuntimeError:
        return False


def _run(
    operator: Callable[..., Any], case: ProbeCase, device: torch.device
) -> tuple[list[Tensor], float]:
    synchronize = torch.get_device_module(device).synchronize
    # The first call loads the operator's binary.
    operator(*case.arguments)
    case.reset()
    synchronize(device)
    start = time.perf_counter()
    returned = operator(*case.arguments)
    synchronize(device)
    seconds = time.perf_counter() - start
    return case.results(returned), seconds


def _replay(operator: Callable[..., Any], case: ProbeCase, graph: Graph) -> list[Tensor]:
    """Capture on other data than the replay's, so that a frozen or skipped launch shows."""
    first = tree_leaves(case.arguments)[0]
    case.reset()
    data = first.clone()
    (first.view(torch.int8) if first.dtype == FP8 else first).neg_()  # no NPU negates fp8
    operator(*case.arguments)
    with graph.capture():
        returned = operator(*case.arguments)
    case.reset()
    first.copy_(data)
    graph.replay([])
    return case.results(returned)
