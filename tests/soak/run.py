"""The soak test: `python -m tests.soak.run`. docs/reliability.md describes it."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.servers import serve
from tests.soak.load import CLIENTS, ENGINE_ARGS, MIB, run_load, run_long_request
from tests.soak.workloads import LONG_TOKENS, USUAL_TOKENS, Lookups, RandomPrompts
from vllm_ascend_sfa.tools.processes import exit_on_termination

WORKLOADS = {workload.name: workload for workload in (RandomPrompts, Lookups)}
_PROMPTS_PER_PREFIX = 4
# The allocator's own drift. Losing 32 KiB with each request would pass it.
_MOST_GROWTH = 48 * MIB
# Ten times the tokens, each of which the indexer scores against ten times the keys. For the tiny
# model that makes 25 times the arithmetic.
_MOST_SLOWDOWN = 25


def soak(workload, count, scratch):
    """Print the figures of one pass, and return its problems."""
    model = workload.model.write(scratch / workload.name)
    with serve(model, scratch / "server.log", ENGINE_ARGS | workload.engine_args) as server:
        try:
            server.wait_until_ready()
            cases = workload.cases(server, _PROMPTS_PER_PREFIX)
            long, long_case = run_long_request(server, workload)
            load = run_load(server, cases, count, once=[long_case])
        except Exception:
            print(*server.log.splitlines()[-60:], sep="\n", file=sys.stderr)
            raise
        has_traceback = "Traceback" in server.log

    verdicts = ", ".join(f"{load.verdicts[kind]} {kind}" for kind in ("right", "near-tie", "wrong"))
    rows = {
        "requests": f"{count} from {CLIENTS} clients in {load.seconds:.0f} s",
        "answers": verdicts,
        "dropped streams": load.dropped,
        "preemptions": load.preemptions,
        "prefix hits": f"{load.prefix_hit_share:.0%} of prompt tokens",
        "accepted drafts": load.accepted_drafts,
        "graph replays": load.graph_replays,
        "blocks came back": load.blocks_came_back,
        "memory growth": f"{load.memory_growth / MIB:.0f} MiB after the warm-up",
        "long request": f"{long.long_seconds:.1f} s for {LONG_TOKENS} tokens, against "
        f"{long.usual_seconds:.1f} s for {USUAL_TOKENS}; {long.memory_growth / MIB:.0f} MiB more, "
        f"of {long.reserved / MIB:.0f} MiB reserved",
    }
    print(workload.name, *(f"  {name:<18}{value}" for name, value in rows.items()), sep="\n")
    checks = {
        "the log has a traceback": has_traceback,
        "memory keeps growing": load.memory_growth > _MOST_GROWTH,
        "the long answer is wrong": long.verdict == "wrong",
        "the long request is too slow": long.long_seconds > _MOST_SLOWDOWN * long.usual_seconds,
        "the long request takes more memory than is reserved": long.memory_growth > long.reserved,
    }
    return load.problems() + [problem for problem, failed in checks.items() if failed]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000, help="in each pass (default: 2000)")
    parser.add_argument("--only", choices=WORKLOADS, help="run one of the two passes")
    options = parser.parse_args()
    if options.requests < CLIENTS:
        parser.error(f"--requests must be at least {CLIENTS}, one for each client")
    problems = []
    with exit_on_termination(), tempfile.TemporaryDirectory(prefix="sfa-soak-") as scratch:
        for name in [options.only] if options.only else WORKLOADS:
            found = soak(WORKLOADS[name](), options.requests, Path(scratch))
            problems += [f"{name}: {problem}" for problem in found]
            sys.stdout.flush()
    print("FAILED" if problems else "PASSED", *problems, sep="\n  ")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
