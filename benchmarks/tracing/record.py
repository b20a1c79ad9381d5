"""The counts on record, which a test holds ours to, and the tables that the docs show of them."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from benchmarks.pages import PERFORMANCE, README, ROOT, table, write_section
from benchmarks.tracing.cases import BESIDE_WIDE_DCP, CASES, SAMPLINGS
from benchmarks.tracing.upstream_site import VERSION

Row = dict[str, Any]
Rows = dict[tuple[str, str, str], Row]
PLUGINS = "ours", "upstream"
RECORD = ROOT / "benchmarks/launch_counts.json"


def write(rows: list[Row]) -> None:
    """Rows that were not traced this time stay as they are."""
    recorded = json.loads(RECORD.read_text()) if RECORD.exists() else []
    known = {(row["plugin"], row["case"], row["sampling"]): row for row in (*recorded, *rows)}
    lines = ",\n".join(json.dumps(known[key]) for key in sorted(known))
    RECORD.write_text(f"[\n{lines}\n]\n")
    write_section(README, "launches", _headline(known))
    write_section(PERFORMANCE, "launches", _by_case(known, _LAUNCHES))
    write_section(PERFORMANCE, "bytes", _by_case(known, _BYTES))
    picks = known["ours", BESIDE_WIDE_DCP, "greedy"]
    sizes = [_count(key)(picks) for key in ("pick_bytes", "pick_bytes_with_heads")]
    head = "Bytes for each owned pick", "The picks and their rows", "With queries and results"
    write_section(PERFORMANCE, "picks", table(head, [["int8 cache, DCP 16", *sizes]]))


def _count(key: str) -> Callable[[Row], str]:
    return lambda row: f"{row[key]:,}" if key in row else ""


def _size(key: str, unit: int) -> Callable[[Row], str]:
    return lambda row: f"{(size := row[key] / unit):,.{int(size < 100)}f}"


def _total(row: Row) -> str:
    return f"{row['graph'] + row['eager']:,}"


def _moved(row: Row) -> str:
    return f"{(row['bytes_read'] + row['bytes_written']) / 2**20:,.0f}"


_LAUNCHES = {
    "In an MoE layer": (_count("layer"), "greedy"),
    "If it reuses picks": (_count("reusing_layer"), "greedy"),
    "In graphs": (_count("graph"), "greedy"),
    "Eager, greedy": (_count("eager"), "greedy"),
    "Eager, top-p": (_count("eager"), "top_p"),
    "Replays": (_count("replays"), "greedy"),
    "Collectives": (_count("collectives"), "greedy"),
    "Memory copies": (_count("copies"), "greedy"),
    "Mixed step": (_count("mixed_eager"), "greedy"),
}
_BYTES = {
    "MiB read and written": (_moved, "greedy"),
    "MiB read": (_size("bytes_read", 2**20), "greedy"),
    "MiB written": (_size("bytes_written", 2**20), "greedy"),
    "MiB written, top-p": (_size("bytes_written", 2**20), "top_p"),
    "KiB of hidden copies": (_size("bytes_hidden", 2**10), "greedy"),
    "KiB on the wire": (_size("bytes_on_wire", 2**10), "greedy"),
    "Expert rows": (_count("expert_rows"), "greedy"),
}


def _by_case(known: Rows, columns: dict[str, tuple[Callable[[Row], str], str]]) -> str:
    def cell(case: str, show: Callable[[Row], str], sampling: str) -> str:
        rows = (known.get((plugin, case, sampling)) for plugin in PLUGINS)
        sides = [show(row) if row else "" for row in rows]
        return " / ".join(side or "-" for side in sides) if any(sides) else ""

    lines = ([f"`{name}`", *(cell(name, *column) for column in columns.values())] for name in CASES)
    return table(["Ours / vllm-ascend", *columns], lines)


def _headline(known: Rows) -> str:
    sides = [(plugin, case) for case in ("plain", "dcp_mtp") for plugin in PLUGINS]

    def line(title: str, show: Callable[[Row], str], samplings: Iterable[str]) -> list[str]:
        cells = ([show(known[*side, each]) for each in samplings] for side in sides)
        return [title, *("; ".join(cell) for cell in cells)]

    head = ["One decode step", "Ours", f"vllm-ascend {VERSION}"]
    head += ["Ours, DCP 2 and MTP 3", "vllm-ascend, the same"]
    lines = [
        line("Launches in one MoE layer", _count("layer"), ["greedy"]),
        line("Launches outside graphs: greedy; top-p", _count("eager"), SAMPLINGS),
        line("All launches: greedy; top-p", _total, SAMPLINGS),
        line("Graph replays", _count("replays"), ["greedy"]),
        line("MiB read and written: greedy; top-p", _moved, SAMPLINGS),
        line("Collectives", _count("collectives"), ["greedy"]),
    ]
    return table(head, lines)
