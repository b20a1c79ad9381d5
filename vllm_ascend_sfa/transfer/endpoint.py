"""A Mooncake TransferEngine, and the memory that it may read and write."""

import os
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import transfer_engine_registry
from vllm.utils.network_utils import get_ip, join_host_port

from vllm_ascend_sfa.errors import ConfigurationError

# Mooncake's TCP transport fails a batch that overflows its queue for a peer, which holds this many.
MOST_DESCRIPTORS = 1024


class Endpoint:
    def __init__(self, protocol: str) -> None:
        from mooncake.engine import TransferEngine

        self.protocol, self._host = protocol, get_ip()
        if protocol == "tcp":
            # Mooncake takes the protocol for a hint, and would prefer any RDMA card that it finds.
            os.environ.setdefault("MC_FORCE_TCP", "1")
        self.engine = TransferEngine()
        if code := self.engine.initialize(self._host, "P2PHANDSHAKE", protocol, ""):
            raise ConfigurationError(
                "--kv-transfer-config",
                f"Mooncake's {protocol} transport did not start on {self._host} ({code})",
                "See its log above, and set VLLM_HOST_IP to an address of this host",
            )
        self.session = join_host_port(self._host, self.engine.get_rpc_port())
        self._offered: set[tuple[int, int]] = set()

    @classmethod
    def of_rank(cls, protocol: str) -> "Endpoint":
        """The pool's, if there is one: with its own, a pair would register the caches twice."""
        shared = transfer_engine_registry.get_shared_transfer_engine()
        return shared.engine if shared else cls(protocol)

    def offer(self, address: int, size: int) -> "Endpoint":
        if (address, size) in self._offered:
            return self
        if code := self.engine.register_memory(address, size):
            raise ConfigurationError(
                "--kv-transfer-config",
                f"Mooncake did not register the caches' {size / 2**30:.1f} GiB ({code})",
                "See its log above. CANN registers at most 50 GB: lower --kv-cache-memory-bytes",
            )
        self._offered.add((address, size))
        return self

    def share(self) -> None:
        transfer_engine_registry.register_shared_transfer_engine(
            engine=self,
            hostname=self._host,
            rpc_port=self.engine.get_rpc_port(),
            protocol=self.protocol,
        )

    def stop_sharing(self) -> None:
        transfer_engine_registry.clear_shared_transfer_engine(self)

    def get_engine(self) -> Any:
        """vLLM's client of the pool asks this of what has been shared."""
        return self.engine.get_engine()
