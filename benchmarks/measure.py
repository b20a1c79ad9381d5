"""What all benchmarks share: fair timing, and figures beside their targets."""

import argparse
import json
import os
import platform
import random
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

Key = TypeVar("Key")


@dataclass(frozen=True)
class Figure:
    """`value` is a ratio within one run, or an exact count."""

    what: str
    baseline: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    @property
    def met(self) -> bool:
        return (self.at_least or 0) <= self.value and (
            self.at_most is None or self.value <= self.at_most
        )

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return f"≥ {self.at_least:g}"
        return "" if self.at_most is None else f"≤ {self.at_most:g}"


def table(figures: Iterable[Figure]) -> str:
    lines = ["| What | Against | Ratio | Target | Detail |", "|---|---|--:|---|---|"]
    for each in figures:
        target = each.target + ("" if each.met else ", **missed**")
        lines.append(
            f"| {each.what} | {each.baseline} | {each.value:.2f} | {target} | {each.detail} |"
        )
    return "\n".join(lines)


def parser(description: str | None, can_be_quick: bool = True) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--json", action="store_true", help="end with the results as one line")
    if can_be_quick:
        arguments.add_argument("--quick", action="store_true", help="small sizes, as a rehearsal")
    return arguments


def report(figures: list[Figure], as_json: bool) -> None:
    print(table(figures))
    if as_json:
        print(json.dumps({"figures": [asdict(each) for each in figures]}))


def median_seconds(
    jobs: Mapping[Key, Callable[[], object]], rounds: int, burst: int = 1
) -> dict[Key, float]:
    """The jobs take turns in random order, so that any drift of the machine slows them alike."""
    samples: dict[Key, list[float]] = {key: [] for key in jobs}
    order = random.Random(0)
    for _ in range(rounds):
        for key in order.sample(list(jobs), len(jobs)):
            if burst > 1:
                jobs[key]()  # warms the processor's caches
            for _ in range(burst):
                start = time.perf_counter()
                jobs[key]()
                samples[key].append(time.perf_counter() - start)
    return {key: statistics.median(each) for key, each in samples.items()}


def machine() -> str:
    name = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{name[1] if name else platform.machine()}, {len(os.sched_getaffinity(0))} cores"
