"""Reading a trace of the dry NPU into steps."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

_WORK = ("launch", "hccl", "copy", "blocking-copy", "aclop", "replay", "sync")


class Operand(NamedTuple):
    role: str  # "read", "written", or "changed" in place
    dtype: str
    shape: list[int]
    strides: list[int]

    @property
    def size(self) -> int:
        """In bytes."""
        digits = "".join(filter(str.isdigit, self.dtype.partition("_")[0]))
        return math.prod(self.shape) * int(digits or 8) // 8

    @property
    def is_dense(self) -> bool:
        step = 1
        for length, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if length != 1 and stride != step:
                return False
            step *= length
        return True

    @property
    def is_transposed(self) -> bool:
        """Dense once its last two axes are swapped."""
        shape, strides = ([*each[:-2], *each[:-3:-1]] for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides).is_dense

    def __str__(self) -> str:
        mark = "" if self.is_dense else "'" if self.is_transposed else "~"
        role = {"read": "", "written": "=>", "changed": "<=>"}[self.role]
        return f"{role}{self.dtype}[{','.join(map(str, self.shape))}]{mark}"


@dataclass
class Event:
    kind: str  # one of _WORK
    words: list[str]
    layer: int | None = None
    in_graph: bool = False
    operands: list[Operand] = field(default_factory=list)
    callers: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.words[0].removeprefix("aclnn").replace("ascendc:triton:", "triton:")

    @property
    def is_custom(self) -> bool:
        """An AscendC or Triton kernel, which gets bare addresses."""
        return self.name.startswith(("ascendc:", "triton:"))

    def __str__(self) -> str:
        text = " ".join([self.kind, *self.words])
        if self.kind == "launch":
            remarks = [word for word in self.words if word.startswith("!")]
            text = " ".join([self.name, *map(str, self.operands), *remarks])
        return f"{text}   # {' < '.join(self.callers)}" if self.callers else text


class Step(NamedTuple):
    tokens: int
    events: list[Event]  # in order, with each graph's after its replay


def first_rank(folder: Path) -> list[Step]:
    for path in folder.glob("trace.*"):
        if "note rank 0\n" in (text := path.read_text()):
            return list(_steps(text.splitlines()))
    raise FileNotFoundError(f"{folder} has no trace of the first rank")


def _steps(lines: list[str]) -> Iterator[Step]:
    graphs: dict[str, list[Event]] = {}
    step, layer, captured, undescribed = Step(0, []), None, [], []
    for line in lines:
        where, kind, *words = line.split(" ")
        if kind == "begin":
            captured = graphs[words[0]] = []
        elif kind == "note" and words[0] == "step":
            if step.tokens:
                yield step
            step = Step(int(words[1]), [])
        elif kind == "note" and words[0] == "layer":
            layer = int(words[1]) if words[1:] else None
        elif kind == "note" and words[0] == "details":
            _describe(undescribed, *json.loads(line.partition(" details ")[2]))
            undescribed = []
        elif kind in _WORK:
            # A task update launches again, outside the graph, what the graph also runs.
            event = Event(kind, words, layer, in_graph=where == "captured")
            (captured if event.in_graph else step.events).append(event)
            if kind == "replay":
                step.events.extend(map(replace, graphs[words[0]]))
            else:
                undescribed.append(event)
    yield step


def _describe(events: list[Event], callers: list[str], launches: list[list[list]]) -> None:
    for event in events:
        event.callers = [each.removeprefix("vllm_ascend_sfa.") for each in callers]
    launched = [event for event in events if event.kind == "launch"]
    for event, operands in zip(launched[::-1], launches[::-1], strict=False):
        event.operands = [Operand(*each) for each in operands]
