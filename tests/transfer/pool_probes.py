"""More methods for the workers of an engine with a pool."""

import ctypes
from unittest.mock import patch

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group

from tests.transfer.handover_probes import HandoverProbes
from vllm_ascend_sfa.transfer.pool.service import Service


def _client():
    return get_kv_transfer_group().connector_worker


class PoolProbes(HandoverProbes):
    def pool_value(self, key):
        return list(_client().store.get(key))

    def remove_from_pool(self, key):
        return [_client().store.remove(key, True)]

    def lose_the_next_load(self):
        """As when the pool evicts a block between the lookup and the load."""
        get = Service.get

        def too_late(service, keys, *pieces):
            patcher.stop()
            service.store.remove(keys[-1], True)
            return get(service, keys, *pieces)

        patcher = patch.object(Service, "get", too_late)
        patcher.start()

    def block_bytes(self, names, block):
        """The pages of these layers' planes, one after another."""
        layers = self.vllm_config.compilation_config.static_forward_context
        pages = [pages[block] for name in names for pages in layers[name].pages()]
        return torch.cat([page.view(torch.uint8) for page in pages]).tolist()

    def watch_pool(self):
        """On an NPU: note the device of each thread that stores or loads."""
        self._pool_devices = set()

        def watched(move):
            def moving(*args):
                device = ctypes.c_int(-1)
                ctypes.CDLL("libascendcl.so").aclrtGetDevice(ctypes.byref(device))
                self._pool_devices.add(device.value)
                return move(*args)

            return moving

        patch.multiple(Service, get=watched(Service.get), put=watched(Service.put)).start()

    def pool_devices(self):
        return sorted(self._pool_devices)
