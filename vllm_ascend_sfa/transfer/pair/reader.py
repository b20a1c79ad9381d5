"""A decode rank's loads. Each has a thread, so a silent prefill delays no step and no other."""

import threading
import time
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from typing import NamedTuple

from vllm.utils.network_utils import join_host_port

from vllm_ascend_sfa.log import logger
from vllm_ascend_sfa.transfer.identity import Identity, first_difference
from vllm_ascend_sfa.transfer.pair import wire
from vllm_ascend_sfa.transfer.pair.link import Link
from vllm_ascend_sfa.transfer.pair.messages import (
    Confirm,
    Done,
    HandoverError,
    Leased,
    Open,
    PlaneAddress,
)
from vllm_ascend_sfa.transfer.pair.metrics import Recorder
from vllm_ascend_sfa.transfer.pair.orders import Load
from vllm_ascend_sfa.transfer.pair.routes import Route
from vllm_ascend_sfa.transfer.pair.ticket import Ticket

_MOST_PREFILLS = 1024


class _Prefill(NamedTuple):
    instance: str
    route: Route


class Reader:
    def __init__(
        self,
        link: Link,
        planes: Mapping[str, PlaneAddress],
        identity: Identity,
        number: int,
        recorder: Recorder,
    ) -> None:
        self._link, self._planes, self._identity = link, planes, identity
        self._number, self._recorder = number, recorder
        self._prefills: dict[tuple[str, int], _Prefill] = {}
        self._results: SimpleQueue[tuple[str, bool]] = SimpleQueue()

    def start(self, load: Load, prepare: Callable[[], None]) -> None:
        """`prepare` runs in the load's thread, and returns once the blocks may be written."""
        try:
            threading.Thread(target=self._run, args=(load, prepare), daemon=True).start()
        except RuntimeError as error:  # the process may have no more threads
            self._fail(load, error)

    def results(self) -> dict[str, bool]:
        """Whether each load that has ended since the last call succeeded."""
        return dict(self._results.get() for _ in range(self._results.qsize()))

    def _run(self, load: Load, prepare: Callable[[], None]) -> None:
        try:
            if isinstance(load.ticket, str):
                raise HandoverError("parameters", load.ticket)
            self._read(load, load.ticket, prepare)
        except Exception as error:  # a load that is never reported would hold its blocks for good
            self._fail(load, error)
        else:
            self._results.put((load.request, True))

    def _read(self, load: Load, ticket: Ticket, prepare: Callable[[], None]) -> None:
        began = time.perf_counter()
        route, blocks = self._open(ticket, load.prompt)
        prepare()
        for batch in route.batches(blocks, load.blocks, load.span):
            self._link.read(batch)
            self._recorder.add(bytes=sum(batch.sizes), descriptors=len(batch.sizes))
        # Had the lease ended meanwhile, its blocks might have gone to another prompt.
        wire.ask(ticket.address, Confirm(ticket.remote_lease, load.prompt), Done)
        self._recorder.read(time.perf_counter() - began)

    def _open(self, ticket: Ticket, prompt: bytes) -> tuple[Route, list[list[int]]]:
        known = self._prefills.get(ticket.address)
        question = Open(ticket.remote_lease, prompt, known.instance if known else "")
        leased = wire.ask(ticket.address, question, Leased)
        if (engine := leased.engine) is not None:
            if difference := first_difference(self._identity, engine.identity):
                raise HandoverError("mismatch", f"the engines differ: {difference}")
            known = _Prefill(engine.instance, Route(self._planes, engine.ranks, self._number))
            if len(self._prefills) >= _MOST_PREFILLS:
                self._prefills.clear()
            self._prefills[ticket.address] = known
        if known is None:
            raise HandoverError("protocol", "the prefill did not describe itself")
        return known.route, leased.blocks

    def _fail(self, load: Load, error: Exception) -> None:
        source = "" if isinstance(load.ticket, str) else join_host_port(*load.ticket.address)
        logger.error(
            "The hand-over of %s%s failed: %s.",
            load.request,
            source and f" from {source}",
            error,
            exc_info=None if isinstance(error, HandoverError) else error,
        )
        self._recorder.failure(error.cause if isinstance(error, HandoverError) else "read")
        self._results.put((load.request, False))
