"""`vllm serve` on loopback, in a session of its own, and a plain HTTP client for it."""

import json
import os
import re
import signal
import sys
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil

from tests import dry_npu
from vllm_ascend_sfa.tools.processes import free_port, process_group

ROOT = Path(__file__).parents[1]
LOOPBACK = "127.0.0.1"
START_SECONDS = 300
END_SECONDS = 60
# An answer that takes longer counts as a hang.
ANSWER_SECONDS = 180


def wait_for(condition, seconds):
    """Whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return bool(holds)


class Server:
    def __init__(self, leader, port, log, host=LOOPBACK):
        self.leader, self.host, self.port, self._log = leader, host, port, log

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def processes(self):
        """Its living processes, those that have lost their parent included."""
        members = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.leader.pid and process.status() != "zombie":
                    members.append(process)
        return members

    def wait_until_ready(self):
        def is_healthy():
            with suppress(OSError):
                return self.request("/health")[0] == 200

        wait_for(lambda: self.leader.poll() is not None or is_healthy(), START_SECONDS)
        assert is_healthy(), self.log

    def assert_ends(self):
        """By itself, within a minute, and with no process left."""
        ended = wait_for(lambda: not self.processes(), END_SECONDS)
        assert ended, f"{self.processes()}\n{self.log[-5000:]}"

    def kill(self):
        """Every process at once, with no chance to clean up."""
        os.killpg(self.leader.pid, signal.SIGKILL)
        self.leader.wait()
        self.assert_ends()

    @contextmanager
    def sent(self, path, body):
        """The connection of a request whose reply is not read yet. Leaving hangs up."""
        with closing(HTTPConnection(self.host, self.port, timeout=ANSWER_SECONDS)) as connection:
            content = body if isinstance(body, bytes | None) else json.dumps(body)
            method = "GET" if body is None else "POST"
            connection.request(method, path, content, {"Content-Type": "application/json"})
            yield connection

    @contextmanager
    def _response(self, path, body):
        with self.sent(path, body) as connection, connection.getresponse() as response:
            yield response

    def request(self, path, body=None):
        """(status, text). A body, as bytes or as data for JSON, makes it a POST."""
        with self._response(path, body) as response:
            return response.status, response.read().decode()

    def post(self, path, body):
        status, text = self.request(path, body)
        assert status == 200, text
        return json.loads(text)

    def complete(self, prompt, count, **options):
        """The reply, with `count` greedy tokens."""
        return self.post("/v1/completions", greedy(prompt, count, **options))

    def events(self, path, body):
        """A streamed reply's events as they come. Closing the generator drops the connection."""
        with self._response(path, body | {"stream": True}) as response:
            assert response.status == 200, response.read()
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise ConnectionError(event["error"])
                    yield event

    def stream(self, prompt, count, **options):
        """The tokens of `complete` as they come."""
        with closing(self.events("/v1/completions", greedy(prompt, count, **options))) as events:
            for event in events:
                yield from event["choices"][0]["token_ids"]

    def on_ranks(self, method):
        """Each rank's result. vLLM turns all but lists and dicts into strings."""
        return self.post("/collective_rpc", {"method": method})["results"]

    def metric(self, name, label=""):
        """The sum of the samples, or of those with a label such as `cause="read"`."""
        pattern = rf"^vllm:{name}{{.*{label}.*}} (\S+)$"
        values = re.findall(pattern, self.request("/metrics")[1], re.M)
        assert values, f"vLLM reports no {name}"
        return sum(map(float, values))


def greedy(prompt, count, **options):
    fixed = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"prompt": prompt, "max_tokens": count} | fixed | options


def tokens_of(reply):
    return reply["choices"][0]["token_ids"]


def as_flags(engine_args):
    flags = []
    for name, value in engine_args.items():
        if value is True:
            flags.append(f"--{name}")
        elif value is not False:
            flags += [f"--{name}", value if isinstance(value, str) else json.dumps(value)]
    return flags


@contextmanager
def launch(command, log, environment=None, host=LOOPBACK, port=None):
    """A server that is starting. `command` ends in the arguments of `vllm serve`."""
    port = port or free_port()
    command = [*map(str, command), f"--host={host}", f"--port={port}"]
    with process_group(command, log, environment) as leader:
        yield Server(leader, port, log, host)


def quick_start():
    """Variables that have ranks without a card forked. They then need not import vLLM."""
    from vllm_ascend_sfa.discovery import why_no_npu

    forking = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "CUDA_VISIBLE_DEVICES": "-1"}
    return forking if dry_npu.is_active() or why_no_npu() else {}


def serve(model, log, engine_args, quick=True, environment=(), under=(), **address):
    """A server from this environment, which can import the tests' probes and be asked for them.

    `under` is a command that runs it, such as `nsenter`.
    """
    path = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    environment = {"PYTHONPATH": path, "VLLM_SERVER_DEV_MODE": "1", **dict(environment)}
    program = [Path(sys.executable).with_name("vllm")]
    if quick and (forking := quick_start()):
        program, environment = [sys.executable, "-m", "tests.frugal"], environment | forking
    command = [*under, *program, "serve", model, *as_flags(engine_args)]
    return launch(command, log, environment, **address)
