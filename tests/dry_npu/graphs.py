"""What a captured graph computes, and the order of its replays and task updates.

The runtime calls these methods with two integers each. A replay runs at once, as far as its first
wait for an external event, and goes on when that event is recorded.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tests.dry_npu.runtime import CardError, runtime


class _Wait(NamedTuple):
    flag: int
    value: int


@dataclass(eq=False)
class _Graph:
    steps: list = field(default_factory=list)
    # The stream and the tick of the latest two replays.
    replays: deque = field(default_factory=lambda: deque(maxlen=2))


@dataclass(eq=False)
class _Task:
    graph: _Graph
    steps: list = field(default_factory=list)

    def __call__(self):
        for step in self.steps:
            step()


class Graphs:
    def __init__(self):
        self._recording: list | None = None
        self._graphs: dict[int, _Graph] = {}
        self._tasks: dict[int, _Task] = {}
        self._flags: dict[int, int] = {}
        self._stalled: deque = deque()  # the rest of a replay that waits

    @property
    def is_recording(self) -> bool:
        return self._recording is not None

    def run_or_record(self, step: Callable[[], object]) -> None:
        if self._recording is not None:
            self._recording.append(step)
        else:
            self._refuse_work_behind_a_wait()
            step()

    def begin_capture(self, handle, _):
        self._graph = self._graphs[handle] = _Graph()
        self._recording = self._graph.steps

    def end_capture(self, *_):
        self._recording = None

    def begin_task(self, handle, _):
        task = self._tasks[handle] = _Task(self._graph)
        self._recording.append(task)
        self._recording = task.steps

    def end_task(self, *_):
        self._recording = self._graph.steps

    def replay(self, handle, stream):
        self._refuse_work_behind_a_wait()
        graph = self._graphs[handle]
        graph.replays.append((stream, runtime.dry_progress(stream, stream)))
        self._stalled.extend(graph.steps)
        self._advance()

    def begin_update(self, handle, stream):
        task = self._task = self._tasks[handle]
        replays = list(task.graph.replays)
        if any(step is task for step in self._stalled):
            other, tick = replays.pop()
            if runtime.dry_progress(stream, other) >= tick:
                raise CardError("the update waits for the replay that waits for it: a deadlock")
        if any(runtime.dry_progress(stream, other) < tick for other, tick in replays):
            raise CardError("a task is updated while an earlier replay may still be running it")
        self._recording = []

    def end_update(self, accepted, _):
        if accepted:
            self._task.steps = self._recording
        self._recording = None

    def wait_for_value(self, flag, value):
        self._recording.append(_Wait(flag, value))

    def write_value(self, flag, value):
        if self._recording is not None:
            self._recording.append(lambda: self._flags.update({flag: value}))
        else:
            self._flags[flag] = value
            self._advance()

    def _advance(self):
        steps = self._stalled
        # vLLM builds models under `with torch.device("npu")`, which is a function mode.
        with (
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
            torch.inference_mode(),
        ):
            try:
                while steps:
                    if not isinstance(steps[0], _Wait):
                        steps.popleft()()
                    elif self._flags.get(steps[0].flag, 0) == steps[0].value:
                        steps.popleft()
                    else:
                        return
            except BaseException:
                steps.clear()
                raise

    def _refuse_work_behind_a_wait(self):
        if self._stalled:
            self._stalled.clear()
            raise CardError("a replay still waits for an external event that nobody has recorded")


graphs = Graphs()
