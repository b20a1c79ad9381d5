"""An operator, the candidates that can serve it, and a layer's choice among them."""

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar, cast

import torch

from vllm_ascend_sfa.ops.cases import Inputs, ProbeCase
from vllm_ascend_sfa.ops.kernels import load_kernels
from vllm_ascend_sfa.ops.limits import CHIPS, Limit
from vllm_ascend_sfa.ops.peers import ALONE, Peers
from vllm_ascend_sfa.ops.shapes import LAYER_TRAITS, OperatorShapes

P = ParamSpec("P")
R = TypeVar("R")
Weights = TypeVar("Weights")


@dataclass(frozen=True, eq=False)
class Candidate(Generic[P, R]):
    """One way to compute an operator. Families use the four subclasses."""

    source: ClassVar[str]

    _: KW_ONLY
    meant_for: Callable[[OperatorShapes, str], bool] = lambda shapes, chip: True
    """Elsewhere it is passed over in silence, because another candidate is as good there."""
    limits: Sequence[Callable[[OperatorShapes, str], Iterable[Limit]]] = ()
    """Outside them it is passed over with a warning."""
    doubt: Callable[[OperatorShapes], str | None] = lambda shapes: None
    """The name of a probe that it must pass on the device before it is trusted."""
    workspace: Callable[[torch.device], int] = lambda device: 0
    """The bytes to keep free for a call, beyond what the memory profile sees."""
    prepare: Callable[[Any], Any] = lambda weights: weights
    """From loaded weights to the form in which it takes them."""
    communicates: bool = False
    """If so, it serves only after all ranks have agreed on it."""
    reads_host_bounds: bool = False
    """If so, a graph that holds it is right only up to the bounds of its capture."""

    def bind(self, ops: "Operators") -> Callable[P, R]:
        raise NotImplementedError

    def load(self) -> str | None:
        """Make it callable in this process, or say why that is not possible."""
        return None

    def outside_limits(self, shapes: OperatorShapes, chip: str) -> str | None:
        broken = [
            f"{limit.quantity} is {limit.value}, and {self._taker(chip)} takes {limit.allowed}"
            for limits in self.limits
            for limit in limits(shapes, chip)
            if not limit.holds
        ]
        return "; ".join(broken) or None

    def _taker(self, chip: str) -> str:
        return chip


@dataclass(frozen=True, eq=False)
class Portable(Candidate[P, R]):
    """Plain torch: the CPU's path, an NPU's fallback, and the reference of every probe."""

    source = "portable"
    run: Callable[P, R]

    def bind(self, ops: "Operators") -> Callable[P, R]:
        return self.run


@dataclass(frozen=True, eq=False)
class Vendor(Candidate[P, R]):
    """Stock operators of torch_npu."""

    source = "ascend"
    run: Callable[P, R]

    def bind(self, ops: "Operators") -> Callable[P, R]:
        return self.run

    def load(self) -> str | None:
        importlib.import_module("torch_npu")  # defines torch.ops.npu
        return None

    def outside_limits(self, shapes: OperatorShapes, chip: str) -> str | None:
        if chip not in CHIPS:
            return f"the limits of chip {chip} are not known"
        return super().outside_limits(shapes, chip)


@dataclass(frozen=True, eq=False)
class Kernel(Vendor[P, R]):
    """An AscendC kernel of this package. It is always probed."""

    _: KW_ONLY
    doubt: Callable[[OperatorShapes], str | None] = lambda shapes: "AscendC kernel's"

    def load(self) -> str | None:
        return super().load() or load_kernels()

    def _taker(self, chip: str) -> str:
        return "the AscendC kernel"


@dataclass(frozen=True, eq=False)
class Composition(Candidate[P, R]):
    """A fused operator in terms of smaller `parts`, each served by its own choice."""

    source = "composed"
    run: Callable[Concatenate["Operators", P], R]
    parts: Sequence["Operator[..., Any]"]

    def bind(self, ops: "Operators") -> Callable[P, R]:
        return partial(self.run, ops)


@dataclass(frozen=True, eq=False)
class Operator(Generic[P, R]):
    name: str
    contract: Callable[P, None]
    """Raises on wrong arguments. Its docstring says what the operator computes."""
    candidates: Sequence[Candidate[P, R]]
    """Best first. The last one needs no NPU, and has no limits."""
    cases: Callable[[Inputs], Sequence[ProbeCase]]
    _: KW_ONLY
    used: Callable[[OperatorShapes], object] = lambda shapes: True
    """Whether a layer of these shapes calls it."""
    sees: tuple[str, ...] = ()
    """Those of `LAYER_TRAITS` on which its choice and its cases depend."""

    @property
    def communicates(self) -> bool:
        return any(each.communicates for each in self.candidates)

    def view(self, shapes: OperatorShapes) -> OperatorShapes:
        """Equal for all layers that this operator cannot tell apart, which then share a choice."""
        unseen = (trait for trait in LAYER_TRAITS if trait not in self.sees)
        return replace(shapes, **{trait: getattr(OperatorShapes, trait) for trait in unseen})

    def probe_cases(
        self, shapes: OperatorShapes, device: torch.device, peers: Peers = ALONE
    ) -> Sequence[ProbeCase]:
        """Equal at every call, in new memory."""
        return self.cases(Inputs(self.view(shapes), device, peers))


class Choice(NamedTuple):
    candidate: Candidate[..., Any]
    reason: str = ""  # why it is not the device's first choice


class Operators:
    """A layer's operators, each bound to its chosen candidate: `ops[RMS_NORM](x, weight, 1e-6)`."""

    def __init__(self, choices: Mapping[Operator[..., Any], Choice]) -> None:
        self._chosen = {operator: choice.candidate for operator, choice in choices.items()}
        self._calls = {
            operator: _checked(operator.contract, candidate.bind(self))
            for operator, candidate in self._chosen.items()
        }
        self.sources = {operator.name: each.source for operator, each in self._chosen.items()}
        self.reasons = {each.name: why for each, (_, why) in choices.items() if why}

    def __getitem__(self, operator: Operator[P, R]) -> Callable[P, R]:
        return self._calls[operator]

    def chosen(self, operator: Operator[P, R]) -> Candidate[P, R]:
        return cast(Candidate[P, R], self._chosen[operator])

    def prepare(self, operator: Operator[..., Any], weights: Weights) -> Weights:
        return self._chosen[operator].prepare(weights)


def _checked(contract: Callable[P, None], run: Callable[P, R]) -> Callable[P, R]:
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        contract(*args, **kwargs)
        return run(*args, **kwargs)

    return call
