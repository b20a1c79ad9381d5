"""Serve a tiny DeepSeek-V3.2 as a prefill and a decode behind vllm-router, and check its answers.

Run it with `make demo-pd`, which gives it a network namespace of its own.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

from vllm_ascend_sfa.tools.comparison.report import verdict
from vllm_ascend_sfa.tools.processes import exit_on_termination, free_port, process_group
from vllm_ascend_sfa.tools.tiny_model.lookup import LookupModel, make_questions

HOST = "127.0.0.1"
MODEL_NAME = "tiny-deepseek-v3.2"
CONNECTOR = '--kv-transfer-config={{"kv_connector":"MooncakeConnectorV1","kv_role":"{}"}}'
BOTH_FLAGS = [
    "--dtype=bfloat16",
    "--kv-cache-dtype=int8",
    '--attention-config={"indexer_kv_dtype":"int8"}',
    '--speculative-config={"method":"mtp","num_speculative_tokens":3}',
    "--max-model-len=1024",
    "--max-num-seqs=1",
    "--max-num-batched-tokens=512",
    "--kv-cache-memory-bytes=32M",
]
FLAGS = {
    "prefill": [CONNECTOR.format("kv_producer"), "--enforce-eager"],
    "decode": [
        CONNECTOR.format("kv_consumer"),
        "--tensor-parallel-size=2",
        "--decode-context-parallel-size=2",
    ],
}
QUESTIONS = 4
TIMEOUT_SECONDS = 600
LOG_TAIL_LINES = 30


class Server(NamedTuple):
    name: str
    port: int
    process: subprocess.Popen[bytes]

    def request(self, path: str, body: dict[str, Any] | None = None) -> str:
        with closing(HTTPConnection(HOST, self.port, timeout=TIMEOUT_SECONDS)) as connection:
            method, content = ("POST", json.dumps(body)) if body else ("GET", None)
            connection.request(method, path, content, {"Content-Type": "application/json"})
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise ConnectionError(f"the {self.name} answered {path} with {response.status}: {text}")
        return text

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionError):
                self.request("/health")
                return
            time.sleep(0.5)
        raise ConnectionError(f"the {self.name} did not start")

    def metric(self, name: str) -> int:
        values = re.findall(rf"^vllm:{name}{{.*}} (\S+)$", self.request("/metrics"), re.M)
        return round(sum(map(float, values)))


def main() -> int:
    outside = "Mooncake listens on every interface, so run this with `make demo-pd`"
    if why_not := os.getenv("NO_NAMESPACE", outside):
        print(f"The demo did not start: {why_not}.", file=sys.stderr)
        return 2
    with exit_on_termination(), tempfile.TemporaryDirectory(prefix="sfa-") as scratch:
        try:
            with ExitStack() as stack:
                prefill, decode, router = start_servers(Path(scratch), stack)
                passed, prompt_tokens = ask_questions(router)
                passed &= show_counters(prefill, decode, prompt_tokens)
        except OSError as error:
            for log in Path(scratch).glob("*.log"):
                tail = log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
                print(f"The {log.stem}'s log ends:", *tail, sep="\n", file=sys.stderr)
            print(f"The demo failed: {error}", file=sys.stderr)
            passed = False
    print("PASSED" if passed else "FAILED")
    return 0 if passed else 1


def start_servers(scratch: Path, stack: ExitStack) -> list[Server]:
    # Spawned workers would each import vLLM again, and vLLM leaves temporary files behind.
    environment = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "TMPDIR": str(scratch)}
    environment |= {"VLLM_HOST_IP": HOST, "VLLM_API_KEY": ""}

    def start(name: str, module: str, *arguments: str) -> Server:
        port = free_port()
        command = [sys.executable, "-P", "-m", module, *arguments]
        command += [f"--host={HOST}", f"--port={port}"]
        process = stack.enter_context(process_group(command, scratch / f"{name}.log", environment))
        return Server(name, port, process)

    model = LookupModel().write(scratch / "model")
    serve = ["vllm.entrypoints.cli.main", "serve", str(model), f"--served-model-name={MODEL_NAME}"]
    engines, routes = [], ["--vllm-pd-disaggregation"]
    for name, flags in FLAGS.items():
        print(f"Starting the {name}: vllm serve", MODEL_NAME, *flags, *BOTH_FLAGS, flush=True)
        engines.append(start(name, *serve, *flags, *BOTH_FLAGS))
        routes += [f"--{name}", f"http://{HOST}:{engines[-1].port}"]
    for engine in engines:
        engine.wait_until_ready()
    print("Starting the proxy: vllm-router", *routes, flush=True)
    router = start("router", "vllm_router.launch_router", *routes)
    router.wait_until_ready()
    return [*engines, router]


def ask_questions(router: Server) -> tuple[bool, int]:
    print("\nEach prompt lists links in random order, and the answer follows them from a start.")
    passed, prompt_tokens = True, 0
    # A list each, so that the decode finds none of them in its own prefix cache.
    for seed in range(QUESTIONS):
        (question,) = make_questions(1, hops=12, seed=seed)
        body = {"model": MODEL_NAME, "prompt": question.prompt, "temperature": 0}
        body["max_tokens"] = len(question.answer_tokens)
        reply = json.loads(router.request("/v1/completions", body))
        asked, answer = question.prompt.splitlines()[-1], reply["choices"][0]["text"]
        right, tokens = answer == question.answer, reply["usage"]["prompt_tokens"]
        print(f"  {tokens} tokens in. {asked}{answer}  {verdict(right)}", flush=True)
        passed &= right
        prompt_tokens += tokens
    return passed, prompt_tokens


def show_counters(prefill: Server, decode: Server, prompt_tokens: int) -> bool:
    """A decode that computed the prompts itself would give right answers too."""
    read = decode.metric("external_prefix_cache_hits_total")
    size = decode.metric("handover_bytes_total") / 2**20
    print(f"\nThe decode read {read} of {prompt_tokens} positions from the prefill: {size:.1f} MiB")
    deadline = time.monotonic() + 10
    while (held := prefill.metric("handover_leases_held")) and time.monotonic() < deadline:
        time.sleep(0.2)
    print(f"The prefill leased {prefill.metric('handover_leases_total')} prompts and holds {held}")
    return read == prompt_tokens - QUESTIONS and not held


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
