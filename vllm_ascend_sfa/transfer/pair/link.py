"""One rank's use of Mooncake's TransferEngine: it offers the caches, and reads into them."""

import os
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from vllm.utils.network_utils import get_ip, join_host_port

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.transfer.pair.messages import HandoverError
from vllm_ascend_sfa.transfer.pair.routes import Batch


@dataclass
class _Peer:
    # One batch at a time, or two would overflow Mooncake's queue for the peer together.
    turn: threading.Lock = field(default_factory=threading.Lock)
    failures: int = 0


class Link:
    def __init__(self, protocol: str, address: int, size: int) -> None:
        self._host, self._protocol, self._region = get_ip(), protocol, (address, size)
        if protocol == "tcp":
            # Mooncake takes the protocol for a hint, and would prefer any RDMA card that it finds.
            os.environ.setdefault("MC_FORCE_TCP", "1")
        self._engine = self._new_engine()
        self.session = join_host_port(self._host, self._engine.get_rpc_port())
        self._peers: dict[str, _Peer] = defaultdict(_Peer)
        self._idle_readers: list[Any] = []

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
            return not self._engine.batch_transfer_sync_read(*batch)
        # Over TCP a batch that has failed goes on. A peer that recovers would write to blocks that
        # are another request's by then, and only the end of the engine stops that. So each batch
        # has an engine to itself, which is kept only if all went well.
        try:
            reader = self._idle_readers.pop()
        except IndexError:
            reader = self._new_engine()
        if reader.batch_transfer_sync_read(*batch):
            return False
        self._idle_readers.append(reader)
        return True

    def _new_engine(self) -> Any:
        from mooncake.engine import TransferEngine

        engine, (address, size) = TransferEngine(), self._region
        if code := engine.initialize(self._host, "P2PHANDSHAKE", self._protocol, ""):
            raise ConfigurationError(
                "--kv-transfer-config",
                f"Mooncake's {self._protocol} transport did not start on {self._host} ({code})",
                "See its log above, and set VLLM_HOST_IP to an address of this host",
            )
        if code := engine.register_memory(address, size):
            raise ConfigurationError(
                "--kv-transfer-config",
                f"Mooncake did not register the caches' {size / 2**30:.1f} GiB ({code})",
                "See its log above. CANN registers at most 50 GB: lower --kv-cache-memory-bytes",
            )
        return engine
