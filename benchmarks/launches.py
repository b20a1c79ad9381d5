"""Count what a decode step of this plugin, and of vllm-ascend, asks of an NPU. Nothing is timed.

Both run as real engines on the dry NPU. docs/performance.md explains the figures.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.pages import ROOT
from benchmarks.tracing import counts, record, traces, upstream_site
from benchmarks.tracing.cases import BESIDE_WIDE_DCP, CASES
from benchmarks.tracing.children import run_on_dry_npu
from benchmarks.tracing.record import PLUGINS, Row


def run_engines(plugin: str, cases: list[str], folder: Path) -> None:
    options, environment = ["--details", "--memory", "32768"], {}
    if plugin == "upstream":
        site = upstream_site.install()
        options += [f"--extension={each}" for each in upstream_site.extensions(site)]
        environment["PYTHONPATH"] = f"{ROOT}{os.pathsep}{site}"
        environment["VLLM_PLUGINS"] = "ascend,ascend_model,ascend_model_loader"
        environment["HOME"] = str(folder)  # it writes logs there
    folder.mkdir(parents=True, exist_ok=True)
    for stale in (trace for case in cases for trace in folder.glob(f"{case}/**/trace.*")):
        stale.unlink()
    print(f"Tracing {plugin}: {', '.join(cases)}", file=sys.stderr, flush=True)
    module = "benchmarks.tracing.engine", plugin, str(folder), *cases
    run_on_dry_npu(options, module, folder, environment)


def count(plugin: str, name: str, folder: Path) -> list[Row]:
    case, steps, rows = CASES[name], traces.first_rank(folder / name), []
    for sampling, (step, mixed) in counts.chosen_steps(steps, case).items():
        for kind, listed in ((sampling, step), (f"{sampling}-mixed", mixed)):
            if listed is not None:
                (folder.parent / f"{plugin}-{name}-{kind}.txt").write_text(counts.listing(listed))
        rows.append({"plugin": plugin, "case": name, "sampling": sampling})
        rows[-1] |= counts.figures(step, case) | counts.mixed_figures(mixed)
    if (plugin, name) == ("ours", BESIDE_WIDE_DCP):
        (step,) = traces.first_rank(folder / name / "picks")
        rows = [row | counts.pick_figures(step) for row in rows]
    return rows


def print_table(rows: list[Row]) -> None:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [columns, *([str(row.get(key, "")) for key in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--json", action="store_true", help="end with the rows as one line")
    add("--plugin", choices=PLUGINS, action="append", help="default: both")
    add("--case", choices=CASES, action="append", help="default: all")
    add("--keep", type=Path, metavar="FOLDER", help="for the traces, and each step's launches")
    add("--recount", type=Path, metavar="FOLDER", help="count kept traces, and run nothing")
    add("--write", action="store_true", help="put the counts on record, and into the docs")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory(prefix="sfa-launches-") as scratch:
        for plugin in options.plugin or PLUGINS:
            folder = Path(options.recount or options.keep or scratch, plugin).absolute()
            cases = [n for n in options.case or CASES if CASES[n].kernels or plugin == "ours"]
            if cases and not options.recount:
                run_engines(plugin, cases, folder)
            rows += [row for name in cases for row in count(plugin, name, folder)]
    print_table(rows)
    if options.write:
        record.write(rows)
    if options.json:
        print(json.dumps({"rows": rows}))


if __name__ == "__main__":
    main()
