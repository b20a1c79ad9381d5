"""Count the bytes and rows of one layer at 16 to 128 ranks. Nothing is timed.

One rank is real, on the dry NPU, and the others are simulated. docs/performance.md has the method.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.pages import PERFORMANCE, table, write_section
from benchmarks.simulation.layouts import LAYOUTS
from benchmarks.tracing.children import run_on_dry_npu

Row = dict[str, Any]


def count(layouts: list[str]) -> list[Row]:
    # More memory than a card has, so that a step which outgrows one shows in its count.
    options = "--devices", "16", "--memory", str(256 << 10)
    with tempfile.TemporaryDirectory(prefix="sfa-wide-") as folder:
        run_on_dry_npu(options, ["benchmarks.simulation.rank", folder, *layouts], Path(folder), {})
        texts = [Path(folder, name, "rows.json").read_text() for name in layouts]
    return [row for text in texts for row in json.loads(text)]


def _step(row: Row) -> str:
    step = f"`{row['layout']}`, {row['phase']} of {row['tokens']:,}"
    step += f" in {row['prompts']} prompts" * (row["prompts"] > 1)
    return step + f", {row['routing']}" * (row["routing"] != "even")


def _if_counted(key: str) -> Callable[[Row], str]:
    return lambda row: f"{row[key]:g}" if key in row else ""


_COLUMNS: dict[str, Callable[[Row], str]] = {
    "Layout and step": _step,
    "MiB sent": lambda row: f"{sum(row['sent'].values()) / 2**20:,.1f}",
    "Sent / routed": lambda row: f"{sum(row['sent'].values()) / row['routed_bytes']:.2f}",
    "Collectives": _if_counted("collectives"),
    "Host reads": _if_counted("host_reads"),
    "Cache rows / pick": _if_counted("rows_per_pick"),
    "Gathers / shared block": _if_counted("gathers_per_shared_block"),
    "Expert rows / routed here": lambda row: f"{row['expert_rows'] / row['rows_routed_here']:.1f}",
    "Most rows at once": lambda row: f"{row['most_expert_rows']:,}",
    "Peak MiB": lambda row: f"{row['peak_bytes'] / 2**20:,.0f}",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="end with the rows as one line")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--layout", choices=LAYOUTS, action="append", help="default: all")
    which.add_argument("--write", action="store_true", help="put the table into the docs")
    options = parser.parse_args()
    rows = count(list(dict.fromkeys(options.layout or LAYOUTS)))
    text = table(_COLUMNS, ([show(row) for show in _COLUMNS.values()] for row in rows))
    print(text)
    if options.write:
        write_section(PERFORMANCE, "wide", text)
    if options.json:
        print(json.dumps({"rows": rows}))


if __name__ == "__main__":
    main()
