"""One rank's use of Mooncake's TransferEngine: it offers the caches, and reads into them."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field

from vllm_ascend_sfa.transfer.endpoint import Endpoint
from vllm_ascend_sfa.transfer.pair.messages import HandoverError
from vllm_ascend_sfa.transfer.pair.routes import Batch


@dataclass
class _Peer:
    # One batch at a time, or two would overflow Mooncake's queue for the peer together.
    turn: threading.Lock = field(default_factory=threading.Lock)
    failures: int = 0


class Link:
    def __init__(self, protocol: str, address: int, size: int) -> None:
        self._protocol, self._region = protocol, (address, size)
        self._endpoint = Endpoint.of_rank(protocol).offer(address, size)
        self.session = self._endpoint.session
        self._peers: dict[str, _Peer] = defaultdict(_Peer)
        self._idle_readers: list[Endpoint] = []

    def read(self, batch: Batch) -> None:
        """Once this has returned or raised, no more of the batch arrives."""
        peer = self._peers[batch.session]
        failures = peer.failures
        with peer.turn:
            # Those who queued behind a failure share it. Each would wait as long again.
            if peer.failures == failures:
                if self._transfer(batch):
                    return
                peer.failures += 1
        raise HandoverError("read", f"Mooncake failed to read from {batch.session}")

    def _transfer(self, batch: Batch) -> bool:
        if self._protocol != "tcp":  # Ascend's transport disconnects from a peer that fails
            return not self._endpoint.engine.batch_transfer_sync_read(*batch)
        # Over TCP a batch that has failed goes on. A peer that recovers would write to blocks that
        # are another request's by then, and only the end of the engine stops that. So each batch
        # has an engine to itself, which is kept only if all went well.
        try:
            reader = self._idle_readers.pop()
        except IndexError:
            reader = Endpoint(self._protocol).offer(*self._region)
        if reader.engine.batch_transfer_sync_read(*batch):
            return False
        self._idle_readers.append(reader)
        return True
