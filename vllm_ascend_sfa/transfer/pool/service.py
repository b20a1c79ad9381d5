"""What a rank's transfer threads take their jobs from, and hand their batches to."""

import threading
from collections.abc import Callable
from queue import Queue
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.store_service import (
    MooncakeStoreService,
)

from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.transfer.endpoint import MOST_DESCRIPTORS

Pieces = list[list[int]]


class _Jobs(Queue[Any]):
    """A job comes out on the rank's device, once the launches made before it have ended.

    That matters for loads too: an earlier step's draft may still write to blocks whose request has
    finished.
    """

    def __init__(self, device_index: int) -> None:
        super().__init__()
        self._device_index = device_index

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        super().put((item, torch.accelerator.current_stream().record_event()), block, timeout)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        item, earlier_launches = super().get(block, timeout)
        # Each thread has its own current device, and Mooncake uses the caller's.
        current_device().activate(self._device_index)
        earlier_launches.synchronize()
        return item


class Service(MooncakeStoreService):
    def __init__(self, store: Any, device_index: int) -> None:
        super().__init__(store)
        self.save_queue, self.load_queue = _Jobs(device_index), _Jobs(device_index)
        # One TCP batch at a time, or a load and a store would overflow a peer's queue together.
        self._turn = threading.Lock()

    def put(
        self, keys: list[str], addrs: Pieces, sizes: Pieces, replicate_config: Any
    ) -> list[int]:
        return self._in_batches(super().put, keys, addrs, sizes, replicate_config)

    def get(self, keys: list[str], addrs: Pieces, sizes: Pieces) -> list[int]:
        return self._in_batches(super().get, keys, addrs, sizes)

    def _in_batches(
        self,
        move: Callable[..., list[int]],
        keys: list[str],
        addrs: Pieces,
        sizes: Pieces,
        *more: Any,
    ) -> list[int]:
        if current_device().mooncake_protocol != "tcp":
            return move(keys, addrs, sizes, *more)
        count, codes = max(MOST_DESCRIPTORS // max(map(len, sizes), default=1), 1), []
        for first in range(0, len(keys), count):
            batch = slice(first, first + count)
            with self._turn:
                codes += move(keys[batch], addrs[batch], sizes[batch], *more)
        return codes
