"""Two prefills and two decodes behind vllm-router, of which some are killed and started again.

Run it through tests/transfer/isolated. docs/reliability.md describes it.
"""

import argparse
import itertools
import os
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from tests.servers import ANSWER_SECONDS, greedy, serve
from tests.transfer.needs import what_is_missing
from tests.transfer.served import (
    WITH_LOGPROBS,
    against_transformers,
    lets_go_of_every_block,
    recording_of,
    router,
)
from vllm_ascend_sfa.tools.comparison.recording import make_prompts
from vllm_ascend_sfa.tools.processes import exit_on_termination
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel

CLIENTS = 16
LEASE_SECONDS = 30
ANSWER_TOKENS = 4
PROMPTS = make_prompts(range(110, 290, 15))
PREFILLS, DECODES = ("prefill-0", "prefill-1"), ("decode-0", "decode-1")
# The server that is killed halfway through each round. It is back for the next.
VICTIMS = ("prefill-0", "decode-0", None)
ENGINE_ARGS = {
    "dtype": "float32",
    "speculative_config": {"method": "mtp", "num_speculative_tokens": 2},
    "max_model_len": 512,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 512,
    "block_size": 32,
    "worker_extension_cls": "tests.e2e.probes.WorkerProbes",
}
# A decode has room for about five prompts, so requests wait, and few are in its prefix cache.
DECODE_ARGS = {
    "num_gpu_blocks_override": 36,
    "compilation_config": {"decode_cudagraph_capture_request_sizes": [2, 4]},
}
PREFILL_ARGS = {"num_gpu_blocks_override": 256, "enforce_eager": True}
ROUTER_FLAGS = [
    "--policy=round_robin",
    "--health-check-interval-secs=1",
    "--cb-timeout-duration-secs=2",
    "--log-level=warning",
]
ENVIRONMENT = {"VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": str(LEASE_SECONDS), "OMP_NUM_THREADS": "1"}


class Request(NamedTuple):
    prompt: list[int]
    count: int
    manner: str  # "whole", "streamed" or "dropped"


class Fleet:
    def __init__(self, model, scratch, stack):
        self._model, self._scratch, self._stack = model, scratch, stack
        self.servers, self.killed, self._counters = {}, [], Counter()
        for name in PREFILLS + DECODES:
            self._start(name)
        self.wait_until_ready(*self.servers)
        sides = ([self.servers[name] for name in side] for side in (PREFILLS, DECODES))
        self.proxy = stack.enter_context(router(*sides, scratch / "router.log", *ROUTER_FLAGS))
        self.proxy.wait_until_ready()

    def _start(self, name, port=None):
        link = {"kv_connector": "MooncakeConnectorV1", "kv_load_failure_policy": "recompute"}
        if name in PREFILLS:
            link |= {"kv_role": "kv_producer", "kv_port": 30000 + PREFILLS.index(name)}
        else:
            link |= {"kv_role": "kv_consumer"}
        arguments = ENGINE_ARGS | (PREFILL_ARGS if name in PREFILLS else DECODE_ARGS)
        arguments["kv_transfer_config"] = link
        log = self._scratch / f"{name}.{len(self.killed)}.log"
        starting = serve(self._model, log, arguments, environment=ENVIRONMENT, port=port)
        self.servers[name] = self._stack.enter_context(starting)

    def wait_until_ready(self, *names):
        for name in names:
            self.servers[name].wait_until_ready()

    def restart(self, name):
        old = self.servers[name]
        self._counters += self._counters_of(old)
        old.kill()
        self.killed.append(old)
        self._start(name, old.port)

    def counters(self):
        """Of all servers, the killed ones included."""
        return sum(map(self._counters_of, self.servers.values()), self._counters)

    def _counters_of(self, server):
        names = "handover_seconds_count", "handover_failures_total", "handover_leases_expired_total"
        return Counter({name: int(server.metric(name)) for name in names})


def draw_requests(count):
    generator = random.Random(0)
    manners = generator.choices(["whole", "streamed", "dropped"], [9, 9, 2], k=count)
    return [
        Request(generator.choice(PROMPTS), generator.randint(1, ANSWER_TOKENS), manner)
        for manner in manners
    ]


def ask(proxy, request):
    prompt, count, manner = request
    body = greedy(prompt, 50 if manner == "dropped" else count, **WITH_LOGPROBS)
    if manner == "whole":
        return recording_of(prompt, proxy.post("/v1/completions", body)["choices"])
    with closing(proxy.events("/v1/completions", body)) as events:
        pieces = itertools.islice(events, 1 if manner == "dropped" else None)
        return recording_of(prompt, [event["choices"][0] for event in pieces])


def ask_until_answered(proxy, request):
    """The recording, and how many errors came before it. A killed server's requests get those."""
    deadline = time.monotonic() + ANSWER_SECONDS
    for errors in itertools.count():
        # `Server` asserts the status.
        with suppress(AssertionError, ConnectionError, HTTPException):
            recording = ask(proxy, request)
            if len(recording.answer) == request.count or (
                request.manner == "dropped" and recording.answer
            ):
                return recording, errors
        if time.monotonic() > deadline:
            raise TimeoutError("a request was never answered")
        time.sleep(1)


def run_round(fleet, requests, victim):
    results = []
    with ThreadPoolExecutor(CLIENTS) as clients:
        for result in clients.map(lambda each: ask_until_answered(fleet.proxy, each), requests):
            results.append(result)
            if victim and len(results) == len(requests) // 2:
                fleet.restart(victim)
    fleet.wait_until_ready(*fleet.servers)
    return [recording for recording, _ in results], sum(errors > 0 for _, errors in results)


def soak(count, scratch):
    """Print the figures, and return the problems."""
    model = TinyModel(num_layers=2, mtp=True).write(scratch / "model")
    requests, recordings, problems = draw_requests(count), [], []
    with ExitStack() as stack:
        fleet = Fleet(model, scratch, stack)
        for server in fleet.servers.values():
            server.on_ranks("poison_caches")
        for number, victim in enumerate(VICTIMS):
            start, share = time.perf_counter(), requests[number :: len(VICTIMS)]
            answers, repeated = run_round(fleet, share, victim)
            recordings += answers
            print(
                f"  {len(share)} requests in {time.perf_counter() - start:.0f} s, "
                f"{victim or 'none'} killed, {repeated} sent again",
                flush=True,
            )
            if repeated and not victim:
                problems.append(f"{repeated} requests failed while all servers ran")
        for name, server in fleet.servers.items():
            if not lets_go_of_every_block(server, 2 * LEASE_SECONDS):
                problems.append(f"{name} still holds blocks")
            work = "handover_leases_total" if name in PREFILLS else "handover_seconds_count"
            if not server.metric(work):
                problems.append(f"{name} took part in no hand-over since its last start")
        counters = fleet.counters()
        if any("Traceback" in each.log for each in (*fleet.servers.values(), *fleet.killed)):
            problems.append("a log has a traceback")

    reads = counters["handover_seconds_count"]
    print(
        f"  {reads} hand-overs, {counters['handover_failures_total']} failed and recomputed, "
        f"{counters['handover_leases_expired_total']} leases expired"
    )
    if reads < 0.9 * count:
        problems.append("more than a tenth of the requests were not handed over")
    report = against_transformers(model, recordings)
    print(report)
    return problems + ["answers differ from those of transformers"] * (not report.passed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="default: 1000")
    options = parser.parse_args()
    if options.requests < (fewest := 2 * CLIENTS * len(VICTIMS)):
        parser.error(f"--requests must be at least {fewest}, so that every kill meets some")
    if missing := what_is_missing():
        sys.exit(f"The soak of pairs cannot run: {missing}.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    print("pairs", flush=True)
    with exit_on_termination(), tempfile.TemporaryDirectory(prefix="sfa-soak-") as scratch:
        problems = ["the run did not finish"]
        try:
            problems = soak(options.requests, Path(scratch))
        finally:
            for log in sorted(Path(scratch).glob("*.log")) if problems else ():
                tail = log.read_text(errors="replace").splitlines()[-20:]
                print(f"{log.name} ends:", *tail, sep="\n", file=sys.stderr)
    print("FAILED" if problems else "PASSED", *problems, sep="\n  ")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
