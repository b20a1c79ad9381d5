"""Runs an engine's processes so that none outlives its caller."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# For runs on one host. Otherwise vLLM and gloo bind to an outside interface and vLLM reports usage.
LOCAL_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    # With a CUDA build of torch, merely looking for GPUs would stop vLLM from forking its workers.
    "CUDA_VISIBLE_DEVICES": "-1",
}

_LEADER_GRACE_SECONDS = 20.0
_GROUP_GRACE_SECONDS = 2.0
# Below those that the kernel hands out, and clear of vLLM's and torch's defaults.
_SERVER_PORTS = range(15_000, 29_000)


def free_port() -> int:
    """For a server that is yet to start. A connection could take the kernel's own pick first."""
    for port in random.SystemRandom().sample(_SERVER_PORTS, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free on 127.0.0.1")


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `SystemExit`, so that clean-up runs as it does for Ctrl-C."""
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            previous = signal.signal(number, lambda received, _: sys.exit(128 + received))
            stack.callback(signal.signal, number, previous)
        yield


@contextmanager
def process_group(
    command: Sequence[str], log: Path | None, environment: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command`, and on leaving stop it and all its descendants.

    Its output goes to `log`, or to the caller's own if that is None.
    """
    with ExitStack() as stack:
        output = stack.enter_context(log.open("wb")) if log else None
        leader = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**LOCAL_ENVIRONMENT, **os.environ, **(environment or {})},
            start_new_session=True,
        )
        stack.callback(_stop, leader)
        yield leader


def _stop(leader: subprocess.Popen[bytes]) -> None:
    try:
        # vLLM frees its shared memory only if the leader stops the others in order.
        leader.terminate()
        with suppress(subprocess.TimeoutExpired):
            leader.wait(_LEADER_GRACE_SECONDS)
        _signal_group(leader.pid, signal.SIGTERM)
        deadline = time.monotonic() + _GROUP_GRACE_SECONDS
        while _signal_group(leader.pid, 0) and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        _signal_group(leader.pid, signal.SIGKILL)
        leader.wait()


def _signal_group(group: int, number: int) -> bool:
    """Whether the group still had a member."""
    try:
        os.killpg(group, number)
    except ProcessLookupError:
        return False
    return True
