"""One rank's Mooncake TransferEngine, with the caches registered."""

import os
import threading
from collections import defaultdict

from vllm.utils.network_utils import get_ip, join_host_port

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.transfer.pair.messages import HandoverError
from vllm_ascend_sfa.transfer.pair.routes import Batch


class Link:
    def __init__(self, protocol: str, address: int, size: int) -> None:
        if protocol == "tcp":
            # Mooncake takes the protocol for a hint, and would prefer any RDMA card that it finds.
            os.environ.setdefault("MC_FORCE_TCP", "1")
        from mooncake.engine import TransferEngine

        host, self._engine = get_ip(), TransferEngine()
        if code := self._engine.initialize(host, "P2PHANDSHAKE", protocol, ""):
            raise ConfigurationError(
                "--kv-transfer-config",
                f"Mooncake did not start on {host} with the {protocol} protocol (error {code})",
                "See its log above, and set VLLM_HOST_IP to an address of this host",
            )
        if code := self._engine.register_memory(address, size):
            raise ConfigurationError(
                "--kv-transfer-config",
                f"Mooncake did not register the caches' {size / 2**30:.1f} GiB (error {code})",
                "See its log above. CANN registers at most 50 GB: lower --kv-cache-memory-bytes",
            )
        self.session = join_host_port(host, self._engine.get_rpc_port())
        # One batch at a time for each peer, or two would overflow its queue together.
        self._turns: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def read(self, batch: Batch) -> None:
        with self._turns[batch.session]:
            code = self._engine.batch_transfer_sync_read(*batch)
        if code:
            raise HandoverError("read", f"Mooncake failed to read from {batch.session}")
