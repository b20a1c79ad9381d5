"""`vllm-ascend-sfa check [vLLM engine flags]`."""

import argparse
import pickle
import re
import sys
import tempfile
from pathlib import Path

from vllm_ascend_sfa.accuracy.engine_run import EngineRun
from vllm_ascend_sfa.accuracy.processes import exit_on_termination, process_group
from vllm_ascend_sfa.accuracy.report import Report, format_table
from vllm_ascend_sfa.accuracy.tiny_model import ARCHITECTURES, TinyModel

SUMMARY = "run a small model with the given vLLM engine flags and compare it with transformers"

_ERROR_LINE = re.compile(r"(?<![\w.])(?:\w+\.)*\w+(?:Error|Exception): .+")


class _EngineError(Exception):
    """The engine refused its flags or stopped."""


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-ascend-sfa check",
        usage="%(prog)s [-h] [--architecture NAME] [--verbose] [vLLM engine flags]",
        description=SUMMARY,
        epilog="Engine flags are those of `vllm serve`, such as -tp 4 -dcp 4 --kv-cache-dtype int8."
        " Exit status: 0 passed, 1 mismatch, 2 the engine did not run.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--architecture",
        choices=ARCHITECTURES,
        default=ARCHITECTURES[0],
        help="default: %(default)s",
    )
    parser.add_argument("--verbose", action="store_true", help="show the engine's log")
    options, engine_flags = parser.parse_known_args(arguments)

    from vllm_ascend_sfa.accuracy.compare import compare

    with exit_on_termination(), tempfile.TemporaryDirectory(prefix="vllm-ascend-sfa-") as scratch:
        model = TinyModel(options.architecture).write(Path(scratch, "model"))
        try:
            run = _run_engine(model, engine_flags, Path(scratch), options.verbose)
        except _EngineError as error:
            print(f"{parser.prog}: {error}", file=sys.stderr)
            return 2
        report = compare(model, run.recordings, run.precision)
    table, passed = summarise(options.architecture, run, report)
    print(table)
    return 0 if passed else 1


def summarise(architecture: str, run: EngineRun, report: Report) -> tuple[str, bool]:
    """The table, and whether the check passed."""

    def on_ranks(key: str) -> str:
        return ", ".join(dict.fromkeys(str(rank[key]) for rank in run.ranks))

    replayed = all(rank["graph_replays"] > 0 for rank in run.ranks)
    graphs = "off"
    if run.graphs_enabled:
        graphs = f"{on_ranks('graphs_captured')} captured, {on_ranks('graph_replays')} replays"
        graphs += " ok" if replayed else " FAILED"
    passed = report.passed and (replayed or not run.graphs_enabled)
    rows = [
        ("model", f"tiny {architecture}, {run.precision.dtype}"),
        ("device", on_ranks("device")),
        ("layout", run.layout),
        ("main cache", on_ranks("main_cache")),
        ("indexer cache", on_ranks("indexer_cache")),
        ("graphs", graphs),
        ("prompt lengths", ", ".join(str(each.prompt_length) for each in run.recordings)),
        *report.rows(),
        ("result", "PASSED" if passed else "FAILED"),
    ]
    return format_table(rows), passed


def _run_engine(model: Path, flags: list[str], scratch: Path, verbose: bool) -> EngineRun:
    """A process of its own keeps vLLM's log out of the table and lets every rank be stopped."""
    result, log = scratch / "result.pickle", scratch / "engine.log"
    module = "vllm_ascend_sfa.accuracy.engine_process"
    command = [sys.executable, "-P", "-m", module, str(model), str(result), *flags]
    with process_group(command, None if verbose else log) as engine:
        status = engine.wait()
    outcome = pickle.loads(result.read_bytes()) if result.exists() else None
    if isinstance(outcome, EngineRun):
        return outcome
    if isinstance(outcome, str):
        raise _EngineError(outcome)
    if verbose:
        raise _EngineError(f"the engine stopped with status {status}; its log is above")
    cause = root_cause(log.read_text(errors="replace"))
    raise _EngineError(f"{cause or f'the engine stopped with status {status}'} (see --verbose)")


def root_cause(log: str) -> str | None:
    """The first exception in a log. Later ones only say that another process has died."""
    for line in log.splitlines():
        if "WARNING " not in line and (match := _ERROR_LINE.search(line)):
            return match.group().strip()
    return None
