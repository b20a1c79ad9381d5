"""Many clients against a four-rank server whose cache is too small for them."""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from tests.servers import ANSWER_SECONDS, tokens_of, wait_for
from tests.soak.workloads import ANSWER_TOKENS, LONG_TOKENS, USUAL_TOKENS, Case

CLIENTS = 32
MIB = 2**20
ENGINE_ARGS = {
    "dtype": "float32",
    "tensor_parallel_size": 2,
    "prefill_context_parallel_size": 2,
    "decode_context_parallel_size": 2,
    "enable_expert_parallel": True,
    "speculative_config": {"method": "mtp", "num_speculative_tokens": 2},
    "max_model_len": 2048,
    "max_num_seqs": CLIENTS,
    "max_num_batched_tokens": 512,
    "block_size": 16,
    # Blocks of 32 tokens: room for the long request, or a third of what the clients ask at once.
    "num_gpu_blocks_override": 68,
    "worker_extension_cls": "tests.e2e.probes.WorkerProbes",
}
_WARM_UP_SHARE = 0.25


class _Request(NamedTuple):
    case: Case
    count: int
    manner: str  # "whole", "streamed" or "dropped"


@dataclass
class LoadResult:
    verdicts: Counter
    dropped: int
    seconds: float
    preemptions: int
    prefix_hit_share: float
    accepted_drafts: int
    graph_replays: int
    blocks_came_back: bool
    memory_growth: int  # bytes since the warm-up, in the process that grew most

    def problems(self):
        checks = {
            f"{self.verdicts['wrong']} answers are wrong": self.verdicts["wrong"],
            "blocks are still held": not self.blocks_came_back,
            # Without these the run would have proved less than it claims.
            "no stream was dropped": not self.dropped,
            "no request was preempted": not self.preemptions,
            "no prefix was shared": not self.prefix_hit_share,
            "no draft was accepted": not self.accepted_drafts,
            "a rank replayed no graph": not self.graph_replays,
        }
        return [problem for problem, failed in checks.items() if failed]


def run_load(server, cases, count, once=()):
    """Send `count` requests, drawn from `cases`. Those in `once` go halfway through."""
    generator = random.Random(0)
    drawn = generator.choices(cases, [case.weight for case in cases], k=count - len(once))
    drawn[count // 2 : count // 2] = once
    requests = [_draw_request(generator, case) for case in drawn]
    counters = (
        "num_preemptions",
        "prefix_cache_hits",
        "prefix_cache_queries",
        "spec_decode_num_accepted_tokens",
    )
    before = [server.metric(f"{name}_total") for name in counters]
    replays_before = _replays(server)

    start, verdicts = time.perf_counter(), Counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        for verdict in clients.map(lambda request: _send(server, request), requests):
            verdicts[verdict] += 1
            if verdicts.total() == int(count * _WARM_UP_SHARE):
                warm = _resident_bytes(server)
    seconds = time.perf_counter() - start

    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    is_idle = wait_for(lambda: not any(map(server.metric, gauges)), ANSWER_SECONDS)
    preemptions, hits, queries, accepted = (
        int(server.metric(f"{name}_total") - old)
        for name, old in zip(counters, before, strict=True)
    )
    return LoadResult(
        verdicts,
        dropped=sum(request.manner == "dropped" for request in requests),
        seconds=seconds,
        preemptions=preemptions,
        prefix_hit_share=hits / queries,
        accepted_drafts=accepted,
        graph_replays=_replays(server) - replays_before,
        # vLLM refuses the reset while any block is referenced.
        blocks_came_back=is_idle and server.post("/reset_prefix_cache", b"")["success"],
        memory_growth=_growth(warm, _resident_bytes(server)),
    )


def _draw_request(generator, case):
    (manner,) = generator.choices(["whole", "streamed", "dropped"], [9, 9, 2])
    count = len(case.answer) if manner == "dropped" else generator.randint(1, len(case.answer))
    return _Request(case, count, manner)


def _send(server, request):
    case, count, manner = request
    wanted = count // 2 if manner == "dropped" else count
    if manner == "whole":
        tokens = tokens_of(server.complete(case.prompt, count))
    else:
        with closing(server.stream(case.prompt, count)) as stream:
            tokens = list(itertools.islice(stream, wanted if manner == "dropped" else None))
    return case.judge(tokens) if len(tokens) == wanted else "wrong"


class LongResult(NamedTuple):
    verdict: str
    usual_seconds: float
    long_seconds: float
    memory_growth: int  # bytes at the peak, in the process that grew most
    reserved: int  # what a rank sets aside at start-up for activations, workspace and graphs


def run_long_request(server, workload):
    """One request of the usual length and one of ten times that, each alone. Also the long case."""
    resident = _resident_bytes(server)
    growth, seconds = 0, []
    for length in (USUAL_TOKENS, LONG_TOKENS):
        with ThreadPoolExecutor(1) as client:
            run = client.submit(_time_alone, server, workload, length)
            while wait([run], 0.05).not_done:
                growth = max(growth, _growth(resident, _resident_bytes(server, resident)))
        case, verdict, taken = run.result()
        seconds.append(taken)
    profile = server.on_ranks("memory_profile")[0]
    reserved = sum(profile[part] for part in ("activations", "workspace", "graphs"))
    return LongResult(verdict, *seconds, growth, reserved), case


def _time_alone(server, workload, length):
    case = workload.case_of_length(server, length)
    start = time.perf_counter()
    tokens = tokens_of(server.complete(case.prompt, ANSWER_TOKENS, cache_salt=f"timed {length}"))
    return case, case.judge(tokens), time.perf_counter() - start


def _replays(server):
    return min(rank["graph_replays"] for rank in server.on_ranks("sfa_report"))


def _resident_bytes(server, processes=None):
    return {process: process.memory_info().rss for process in processes or server.processes()}


def _growth(earlier, later):
    return max(later[process] - size for process, size in earlier.items())
