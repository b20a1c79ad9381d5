"""A pool on the wheel's own programs, and the engines that use it."""

import json
import socket
import sys
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.e2e.offload import counter
from tests.servers import LOOPBACK, wait_for
from vllm_ascend_sfa.tools.processes import free_port, process_group

POOL = {
    "kv_connector": "AscendStoreConnector",
    "kv_role": "kv_both",
    # The default of a second is short for a busy machine, and a late answer counts as a miss.
    "kv_connector_extra_config": {"lookup_timeout_s": 20},
}
_PROBES = {"worker_extension_cls": "tests.transfer.pool_probes.PoolProbes"}


def with_pool(**transfer):
    """Engine arguments."""
    return _PROBES | {"kv_transfer_config": POOL | transfer, "disable_log_stats": False}


def beside_pool(side, *more, role=None):
    """The arguments of one side of a pair, in the form of vllm-ascend's tutorials."""
    link = side["kv_transfer_config"]
    members = [link, POOL | {"kv_role": role or link["kv_role"]}, *more]
    multi = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": members}}
    return _PROBES | {"kv_transfer_config": multi | {"kv_role": link["kv_role"]}}


class Pool:
    def __init__(self, folder, stack):
        self._folder, self._stack, self._port = folder, stack, free_port()
        self._http_port = free_port()
        self.address = f"{LOOPBACK}:{self._port}"

    def start_master(self):
        flags = {"metrics_port": self._http_port, "default_kv_lease_ttl": 1000}
        self._master = self._start("mooncake_master", self._port, rpc_port=self._port, **flags)

    def kill_master(self):
        self._master.kill()
        self._master.wait()

    def keys(self):
        with closing(HTTPConnection(LOOPBACK, self._http_port)) as connection:
            connection.request("GET", "/get_all_keys")
            return set(connection.getresponse().read().decode().split())

    def add_memory(self, size):
        """Memory that outlasts the engines."""
        flags = {"host": LOOPBACK, "metadata_server": "P2PHANDSHAKE", "protocol": "tcp"}
        flags |= {"master_server_address": self.address, "global_segment_size": size}
        port = free_port()
        self._start("mooncake_client", port, port=port, **flags)

    def _start(self, name, ready_port, **flags):
        command = [Path(sys.executable).with_name(name), *(f"--{k}={v}" for k, v in flags.items())]
        log = self._folder / f"{name}.log"
        leader = self._stack.enter_context(process_group(command, log))

        def is_listening():
            with suppress(OSError), socket.create_connection((LOOPBACK, ready_port)):
                return True

        assert wait_for(is_listening, 60), log.read_text()
        return leader


@contextmanager
def pool(folder, size_on_each_rank):
    """Engines that start inside this join it."""
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        running = Pool(folder, stack)
        running.start_master()
        keys = {"master_server_address": running.address, "local_buffer_size": "16MB"}
        path = folder / "mooncake.json"
        path.write_text(json.dumps(keys | {"global_segment_size": size_on_each_rank}))
        patch.setenv("MOONCAKE_CONFIG_PATH", str(path))
        yield running


def empty_the_device(llm):
    """Afterwards only the pool has any rows. vLLM refuses the reset while a block is held."""
    assert wait_for(llm.reset_prefix_cache, 60)
    llm.collective_rpc("poison_caches")


def hits_of(llm, check):
    """How many positions came from the pool into a cache of NaN, while `check` ran."""
    empty_the_device(llm)
    before = counter("external_prefix_cache_hits")
    check()
    return counter("external_prefix_cache_hits") - before
