import os
import select
import signal
import sys
from pathlib import Path

import pytest

from vllm_ascend_sfa.tools import processes
from vllm_ascend_sfa.tools.processes import exit_on_termination, process_group

STUBBORN_GRANDCHILD = """
import os, signal, sys, time
if os.fork() == 0:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pipe = open(sys.argv[1], "w")
time.sleep(20)
"""


def test_termination_stops_a_grandchild_that_ignores_it(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_GROUP_GRACE_SECONDS", 0.05)
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    command = [sys.executable, "-c", STUBBORN_GRANDCHILD, str(pipe)]
    with pytest.raises(SystemExit) as stop, exit_on_termination(), process_group(command, None):
        # Opening waits for the grandchild, and the pipe ends only when that has gone.
        reader = os.open(pipe, os.O_RDONLY)
        signal.raise_signal(signal.SIGTERM)
    ended, _, _ = select.select([reader], [], [], 5)
    os.close(reader)
    assert ended
    assert stop.value.code == 128 + signal.SIGTERM


def test_the_users_environment_wins_over_the_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "chosen")
    monkeypatch.delenv("VLLM_HOST_IP", raising=False)
    log = tmp_path / "log"
    with process_group(["sh", "-c", "echo $GLOO_SOCKET_IFNAME $VLLM_HOST_IP >&2"], log) as shell:
        shell.wait()
    assert log.read_text() == "chosen 127.0.0.1\n"


def test_no_connection_can_take_a_free_port_before_its_server_does():
    least_for_connections, _ = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()
    assert max(processes.free_port() for _ in range(50)) < max(int(least_for_connections), 32768)
