"""`make bench`: run every benchmark, and rewrite the tables of the README and the docs."""

import json
import subprocess
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks import measure
from benchmarks.pages import PERFORMANCE, ROOT, write_section

RATIOS = "whole_requests", "operators", "engines"


def output_of(name: str, *flags: str, under: tuple[Path, ...] = ()) -> list[str]:
    print(f"Running benchmarks/{name}.py", flush=True)
    command = [*under, sys.executable, str(ROOT / "benchmarks" / f"{name}.py"), *flags]
    text = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(text, flush=True)
    return text.splitlines()


def main() -> None:
    output_of("launches", "--write")
    output_of("wide", "--write")
    results = [json.loads(output_of(name, "--json")[-1]) for name in RATIOS]
    figures = [measure.Figure(**each) for result in results for each in result["figures"]]
    ratios = f"{measure.table(figures)}\n\nMachine: {measure.machine()}."
    write_section(PERFORMANCE, "ratios", ratios)
    write_section(PERFORMANCE, "serving", "\n".join(output_of("serving")))
    output_of("handover", "--write", under=(ROOT / "tests/transfer/isolated",))


if __name__ == "__main__":
    main()
