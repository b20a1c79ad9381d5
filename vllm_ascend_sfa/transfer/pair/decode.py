"""The decode's scheduler: it orders one load for each ticket, and always ends the lease."""

import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.request import Request

from vllm_ascend_sfa.log import logger
from vllm_ascend_sfa.transfer.pair import wire
from vllm_ascend_sfa.transfer.pair.messages import Done, HandoverError, Release
from vllm_ascend_sfa.transfer.pair.orders import Load
from vllm_ascend_sfa.transfer.pair.ticket import Ticket, prompt_hash

# Releases that may wait for an answer at once: from one prefill, and from all. A lease whose
# release is dropped expires.
_MOST_RELEASES_OF_ONE, _MOST_RELEASES = 128, 1024


@dataclass
class _Waiting:
    ticket: Ticket | str
    first_position: int = 0


class Decode:
    def __init__(self, may_load: bool) -> None:
        self._may_load = may_load
        self._waiting: dict[str, _Waiting] = {}
        self._loading: dict[str, Ticket | str] = {}
        self._loads: list[Load] = []
        # The samples of one request have the same ticket, which must outlast the slowest.
        self._users: Counter[Ticket] = Counter()
        self._finished_users: Counter[Ticket] = Counter()
        self._releases: list[tuple[tuple[str, int], threading.Thread]] = []

    def add(self, request: Request) -> None:
        try:
            ticket = Ticket.of(request.kv_transfer_params or {})
        except HandoverError as error:
            self._waiting[request.request_id] = _Waiting(str(error))
            return
        if not self._may_load:
            why = "this engine's kv_role is kv_producer, so it reads from no other"
            self._waiting[request.request_id] = _Waiting(why)
            return
        self._users[ticket] += 1
        self._waiting[request.request_id] = _Waiting(ticket)

    def waits(self, request: Request) -> bool:
        return request.request_id in self._waiting

    def positions_to_load(self, request: Request, cached: int) -> int:
        """All but the last, whose logits the decode needs, and whose draft row depends on them."""
        if (waiting := self._waiting.get(request.request_id)) is None:
            return 0
        waiting.first_position = cached
        return max(request.num_prompt_tokens - 1 - cached, 0)

    def start(self, request: Request, blocks: KVCacheBlocks, positions: int) -> None:
        """There is one attempt. After a failure or a preemption, the request is computed here."""
        name = request.request_id
        if (waiting := self._waiting.pop(name, None)) is None:
            return
        if not positions:
            self._give_up(waiting.ticket)
            return
        span = range(waiting.first_position, waiting.first_position + positions)
        self._loading[name] = waiting.ticket
        self._loads.append(
            Load(name, waiting.ticket, prompt_hash(request), blocks.get_block_ids(), span)
        )

    def take_loads(self) -> list[Load]:
        loads, self._loads = self._loads, []
        return loads

    def loaded(self, names: Iterable[str]) -> None:
        """Every rank has stopped reading for these, whatever became of them."""
        for name in self._loading.keys() & names:
            self._give_up(self._loading.pop(name))

    def finish(self, request: Request) -> None:
        if waiting := self._waiting.pop(request.request_id, None):
            # For a request that its server has rejected, vLLM sends one stand-in for all samples.
            self._give_up(waiting.ticket, for_all=request.abort_immediately)

    def _give_up(self, ticket: Ticket | str, for_all: bool = False) -> None:
        if isinstance(ticket, str):
            return
        self._finished_users[ticket] += 1
        if self._finished_users[ticket] < self._users[ticket]:
            return
        del self._users[ticket]
        readers = self._finished_users.pop(ticket)
        if not self._start_release(ticket, None if for_all else readers):
            logger.warning("Too many releases are unanswered, so a lease is left to expire.")

    def _start_release(self, ticket: Ticket, readers: int | None) -> bool:
        self._releases = [each for each in self._releases if each[1].is_alive()]
        of_this_prefill = sum(address == ticket.address for address, _ in self._releases)
        if of_this_prefill >= _MOST_RELEASES_OF_ONE or len(self._releases) >= _MOST_RELEASES:
            return False
        thread = threading.Thread(target=self._release, args=(ticket, readers), daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the process may have no more threads
            return False
        self._releases.append((ticket.address, thread))
        return True

    def _release(self, ticket: Ticket, readers: int | None) -> None:
        try:
            wire.ask(ticket.address, Release(ticket.remote_lease, readers), Done)
        except HandoverError as error:
            logger.warning("A lease on %s, port %d, is left to expire: %s.", *ticket.address, error)
