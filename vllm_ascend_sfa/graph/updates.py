"""Keeping the host arguments of captured launches fresh.

A graph rereads its tensors at every replay but freezes everything else. A launch that takes host
values is bound, at capture, to the metadata builder that owns them. Nothing is passed along at
replay, so nothing can be dropped.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

from vllm_ascend_sfa.device.base import DeviceGraph, HostArguments

_BOUND_STEP = 128


class UpdateSource(Protocol):
    def graph_updates(self) -> HostArguments:
        """The host arguments of this backend's launches, for the step that was built last."""


@dataclass(frozen=True)
class _CoarseBounds:
    """An owner's context bounds, rounded up so that a chain repeats its launches for many steps."""

    owner: UpdateSource
    longest: int  # block tables reach no further

    def graph_updates(self) -> HostArguments:
        exact = self.owner.graph_updates()["context_bounds"]
        bounds = [max(min(each + -each % _BOUND_STEP, self.longest), each) for each in exact]
        return {"context_bounds": bounds}


@dataclass
class CapturedGraph:
    device_graph: DeviceGraph
    context_bucket: int
    task_owners: list[UpdateSource] = field(default_factory=list)
    bucket_owners: set[UpdateSource] = field(default_factory=set)
    """Backends whose context bound is frozen at `context_bucket`, if there are any."""

    @contextmanager
    def capture(self) -> Iterator[None]:
        token = _capturing.set(self)
        try:
            with self.device_graph.capture():
                yield
        finally:
            _capturing.reset(token)


_capturing: ContextVar[CapturedGraph | None] = ContextVar("capturing", default=None)


def launch_updatable(
    owner: UpdateSource, launch: Callable[..., None], *arguments: object, **host: object
) -> None:
    """Run `launch(*arguments, **host)`. In a graph, `owner` supplies `host` at each replay."""
    if graph := _capturing.get():
        graph.task_owners.append(owner)
        graph.device_graph.add_task(launch, arguments, host)
    else:
        launch(*arguments, **host)


def launch_within_context(
    owner: UpdateSource,
    chain: Callable[..., None],
    *arguments: object,
    context_bounds: Sequence[int],
) -> None:
    """Like `launch_updatable`, for a chain of torch operations whose shapes follow the context.

    An NPU can replace only a single launch, so there the chain is captured for a bucket.
    """
    graph = _capturing.get()
    if graph is None:
        chain(*arguments, context_bounds=context_bounds)
    elif graph.device_graph.updates_chains:
        coarse = _CoarseBounds(owner, graph.context_bucket)
        launch_updatable(coarse, chain, *arguments, context_bounds=context_bounds)
    else:
        graph.bucket_owners.add(owner)
        chain(*arguments, context_bounds=[graph.context_bucket] * len(context_bounds))


def update_full_graph_params(
    variants: Sequence[CapturedGraph],
) -> tuple[DeviceGraph, list[HostArguments]]:
    """Ask each backend for its updates, once. Return the graph to replay and its tasks' arguments.

    `variants` are one batch shape's graphs, by rising context bucket.
    """
    owners = {*variants[0].task_owners, *variants[0].bucket_owners}
    updates = {owner: owner.graph_updates() for owner in owners}
    bounds = (updates[owner]["context_bounds"] for owner in variants[0].bucket_owners)
    context = max(map(max, bounds), default=0)
    graph = next((each for each in variants if each.context_bucket >= context), variants[-1])
    return graph.device_graph, [updates[owner] for owner in graph.task_owners]
