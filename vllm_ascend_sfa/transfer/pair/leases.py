"""The blocks that a prefill holds for decodes to read.

A lease leaves this table before its blocks are freed, and its name is never used again. So a reader
that finds it here after reading has read that prompt's rows.
"""

import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from vllm_ascend_sfa.transfer.pair.messages import HandoverError


@dataclass
class Lease:
    name: str
    holder: str  # the request whose blocks these are
    family: str
    prompt: bytes
    blocks: list[list[int]]
    deadline: float
    readers: int = 1


class Leases:
    """The scheduler's thread grants and collects, while the server's threads find and release."""

    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._seconds, self._clock = seconds, clock
        self._lock = threading.Lock()
        self._by_name: dict[str, Lease] = {}  # in the order of their deadlines
        self._by_family: dict[tuple[str, bytes], Lease] = {}
        self._released: list[str] = []

    def __len__(self) -> int:
        return len(self._by_name)

    def grant(self, request: str, family: str, prompt: bytes, blocks: list[list[int]]) -> Lease:
        """The samples of one request, a family, share a lease: their reply has room for one."""
        with self._lock:
            if lease := self._by_family.get((family, prompt)):
                lease.readers += 1
                return lease
            deadline = self._clock() + self._seconds
            lease = Lease(secrets.token_hex(16), request, family, prompt, blocks, deadline)
            self._by_name[lease.name] = self._by_family[family, prompt] = lease
            return lease

    def blocks(self, name: str, prompt: bytes) -> list[list[int]]:
        with self._lock:
            lease = self._by_name.get(name)
        if lease is None:
            raise HandoverError(
                "lease", "the prefill has no such lease: it has expired, was used, or never existed"
            )
        if not secrets.compare_digest(lease.prompt, prompt):
            raise HandoverError("lease", "the lease is for another prompt or cache_salt")
        return lease.blocks

    def release(self, name: str, readers: int | None) -> None:
        with self._lock:
            if lease := self._by_name.get(name):
                lease.readers -= lease.readers if readers is None else readers
                if lease.readers <= 0:
                    self._released.append(self._end(lease))

    def collect(self) -> tuple[list[str], list[str]]:
        """The holders of the leases that were released, and that expired, since the last call."""
        with self._lock:
            released, self._released = self._released, []
            expired, now = [], self._clock()
            while (oldest := next(iter(self._by_name.values()), None)) and oldest.deadline <= now:
                expired.append(self._end(oldest))
        return released, expired

    def _end(self, lease: Lease) -> str:
        del self._by_name[lease.name], self._by_family[lease.family, lease.prompt]
        return lease.holder
