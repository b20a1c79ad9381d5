"""The figures of one steady decode step."""

import re
from collections import Counter
from collections.abc import Callable
from itertools import groupby
from typing import Any

from benchmarks.tracing.cases import (
    EXPERTS,
    PICKING_LAYER,
    RANKS,
    REUSING_LAYER,
    SAMPLINGS,
    STEP_TOKENS,
    WIDE_DCP,
    Case,
)
from benchmarks.tracing.traces import Event, Operand, Step
from benchmarks.tracing.traffic import Accountant, wire_bytes

_SWEEPS_ROWS = re.compile(r"DynamicQuant|Swi[gG]lu")


def chosen_steps(steps: list[Step], case: Case) -> dict[str, tuple[Step, Step | None]]:
    """For each sampling: a late decode step, and a full one that mixes decode and prefill."""
    tokens = case.requests * (1 + case.drafts)
    chosen, mixed = [], None
    for size, run in groupby(steps, lambda step: step.tokens):
        *earlier, step = run
        if size == STEP_TOKENS and earlier:
            mixed = step
        elif size == tokens and len(earlier) > 2:
            if _names(earlier[-2]) != _names(earlier[-1]):
                raise ValueError("Two decode steps of one load launch different kernels")
            chosen.append((earlier[-1], mixed))
    return dict(zip(SAMPLINGS, chosen[-len(SAMPLINGS) :], strict=True))


def _names(step: Step) -> Counter[str]:
    return Counter(each.name for each in step.events if each.kind == "launch")


def figures(step: Step, case: Case) -> dict[str, Any]:
    def of_kind(*kinds: str) -> list[Event]:
        return [each for each in step.events if each.kind in kinds]

    launches, accountant = of_kind("launch", "aclop"), Accountant(case)
    layer = [each for each in launches if each.layer == PICKING_LAYER]
    # The vendor's dispatch and combine leave such a line too, but they are counted as launches.
    collectives = [each for each in of_kind("hccl") if not each.name.startswith("Moe")]
    in_graphs = sum(each.in_graph for each in launches)
    read, written, hidden = map(sum, zip(*map(accountant.of_launch, launches), strict=True))
    copied = sum(int(each.words[1]) for each in of_kind("copy", "blocking-copy"))
    row = {
        "layer": len(layer),
        "graph": in_graphs,
        "eager": len(launches) - in_graphs,
        "replays": len(of_kind("replay")),
        "collectives": len(collectives),
        "copies": len(of_kind("copy", "blocking-copy")),
        "waits": _waits(step),
        "bytes_read": read,
        "bytes_written": written,
        "bytes_hidden": hidden,
        "bytes_copied": copied,
        "bytes_on_wire": sum(map(wire_bytes, collectives)),
        "expert_rows": _expert_rows(layer, step.tokens, case),
    }
    if case.reuses_picks:
        row["reusing_layer"] = sum(each.layer == REUSING_LAYER for each in launches)
    return row


def mixed_figures(step: Step | None) -> dict[str, int]:
    if step is None:
        return {}
    launches = sum(each.kind in ("launch", "aclop") for each in step.events)
    return {"mixed_eager": launches, "mixed_waits": _waits(step)}


def pick_figures(step: Step) -> dict[str, int]:
    """Bytes for each pick that the rank owns: of the picks and their rows, and with the heads'."""
    accountant = Accountant(WIDE_DCP)
    owned = step.tokens * WIDE_DCP.config()["index_topk"] // WIDE_DCP.dcp
    launches = [each for each in step.events if each.kind == "launch"]

    def moved(wanted: Callable[[Operand], bool]) -> int:
        traffic = [accountant.of_launch(each, wanted) for each in launches]
        return sum(each.read + each.written for each in traffic) // owned

    return {"pick_bytes": moved(accountant.is_per_pick), "pick_bytes_with_heads": moved(bool)}


def _waits(step: Step) -> int:
    """All but those for an event, by which another thread awaits an earlier step's tokens."""
    waits = [each for each in step.events if each.kind in ("sync", "blocking-copy")]
    return sum(each.name != "event" for each in waits)


def _expert_rows(layer: list[Event], tokens: int, case: Case) -> int:
    """Rows quantised or activated for each one routed to this rank, if routing is even.

    The routing buffer has a row for each token and choice. A kernel stops after this rank's rows
    only if it is given the counts of the experts.
    """
    config = case.config()
    routed, width = tokens * config["num_experts_per_tok"], config["moe_intermediate_size"]

    def sweeps(launch: Event) -> bool:
        shapes = [each.shape for each in launch.operands if "int" in each.dtype]
        has_counts = any(shape[:1] == [EXPERTS // RANKS] for shape in shapes)
        matrices = [each.shape for each in launch.operands if len(each.shape) > 1]
        is_routed = any(shape[0] == routed and shape[-1] >= width for shape in matrices)
        return bool(_SWEEPS_ROWS.search(launch.name)) and is_routed and not has_counts

    return RANKS if any(map(sweeps, layer)) else 1


def listing(step: Step) -> str:
    """The step's work in order: one layer, all graphs, and what is outside them."""
    parts = {
        f"layer {PICKING_LAYER}": [each for each in step.events if each.layer == PICKING_LAYER],
        "outside the graphs": [each for each in step.events if not each.in_graph],
        "in the graphs": [each for each in step.events if each.in_graph or each.kind == "replay"],
    }
    lines = ["=> is written, <=> changed in place, ~ strided and ' transposed."]
    for title, events in parts.items():
        lines += ["", f"## {title}"]
        number = 0
        for event in events:
            number += event.kind == "launch"
            layer = "" if event.layer is None else f"L{event.layer}"
            lines.append(f"{number if event.kind == 'launch' else '':>4} {layer:2} {event}")
    return "\n".join(lines) + "\n"
