"""`make bench`: run every benchmark, and write the tables and the plot of docs/performance.md."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[0] = str(ROOT)

from matplotlib.figure import Figure as Canvas

from benchmarks import measure

PAGE = ROOT / "docs/performance.md"
RATIOS = "metadata", "whole_requests", "operators", "engines"
TABLES = "serving", "layer_counts", "kernel_counts"


def output_of(name: str, *flags: str) -> list[str]:
    print(f"Running benchmarks/{name}.py", flush=True)
    command = [sys.executable, str(ROOT / "benchmarks" / f"{name}.py"), *flags]
    text = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(text, flush=True)
    return text.splitlines()


def write_section(name: str, text: str) -> None:
    before, after = f"<!-- {name} -->", "<!-- end -->"
    section = re.compile(f"{before}.*?{after}", re.DOTALL)
    PAGE.write_text(section.sub(lambda _: f"{before}\n{text}\n{after}", PAGE.read_text()))


def plot_builders(rows: list[dict[str, Any]]) -> None:
    canvas = Canvas(figsize=(7, 5), layout="constrained")
    axes = canvas.subplots()
    labels = [
        f"{row['step']}, {row['requests']} at {row['context'] >> 10}K "
        f"of {row['max_model_len'] >> 10}K, DCP {row['dcp_size']}"
        for row in rows
    ]
    axes.barh(labels, [row["upstream_microseconds"] for row in rows], label="vllm-ascend")
    ours = axes.barh(labels, [row["microseconds"] for row in rows], label="vllm-ascend-sfa")
    ratios = [f"{row['ratio']:.1f}\N{MULTIPLICATION SIGN}" for row in rows]
    axes.bar_label(ours, ratios, padding=3, color="w")
    axes.set(xlabel="Both metadata builders: µs of host time a step, on a CPU")
    axes.invert_yaxis()
    axes.legend()
    canvas.savefig(PAGE.with_name("metadata.png"), dpi=90)


def main() -> None:
    results = {name: json.loads(output_of(name, "--json")[-1]) for name in RATIOS}
    figures = [measure.Figure(**each) for result in results.values() for each in result["figures"]]
    write_section("ratios", f"{measure.table(figures)}\n\nMachine: {measure.machine()}.")
    plot_builders(results["metadata"]["rows"])
    for name in TABLES:
        write_section(name, "\n".join(line for line in output_of(name) if line.startswith("|")))
    print(measure.table(figures))


if __name__ == "__main__":
    main()
