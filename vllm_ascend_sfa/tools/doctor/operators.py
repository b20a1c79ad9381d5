"""Each Ascend operator against the portable one."""

import json

import torch

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.ops.ascend.limits import unsupported
from vllm_ascend_sfa.ops.probes import GraphFactory, ProbeResult, probe_operator, probe_portable
from vllm_ascend_sfa.ops.selection import needs_probe
from vllm_ascend_sfa.settings.additional import PORTABLE_OPERATORS_KEY
from vllm_ascend_sfa.tools.doctor.report import milliseconds, show
from vllm_ascend_sfa.tools.doctor.workload import Workload


def examine_operators(
    workload: Workload, chip: str, device: torch.device, new_graph: GraphFactory | None
) -> bool:
    """Raises if an operator has left the NPU unable to compute."""
    to_force: set[str] = set()
    all_checked = True
    try:
        for label, (name, shapes) in workload.operators.items():
            is_forced = name in workload.forced
            why_portable = "as asked" if is_forced else unsupported(name, shapes, chip)
            if why_portable:
                result = probe_portable(name, shapes, device, new_graph)
            else:
                result = probe_operator(name, shapes, chip, device, new_graph)
            # Start-up runs some of these probes too, and then needs no remedy.
            falls_back = not result.passed and needs_probe(name, shapes, chip)
            source = "portable" if why_portable or falls_back else "ascend"
            show(label, f"{source:<10}{_verdict(result)}  {why_portable or ''}".rstrip())
            if falls_back and not result.portable_failed:
                # So far it has only run eagerly, as the reference. Now it will serve.
                result = probe_portable(name, shapes, device, new_graph)
                show(f"{label}, fallback", f"{source:<10}{_verdict(result)}")
            if result.portable_failed:
                all_checked = False
            elif not result.passed and source == "ascend":
                to_force.add(name)
    except ConfigurationError as dead_device:
        _, cause, _ = dead_device.args
        show(label, f"{'portable' if why_portable else 'ascend':<10}FAILED  {cause}")
        if not why_portable:
            to_force.add(name)
        raise
    finally:
        if to_force:
            names = sorted(to_force | workload.forced)
            option = json.dumps({PORTABLE_OPERATORS_KEY: names}, separators=(",", ":"))
            show("remedy", f"serve with --additional-config '{option}'")
    return all_checked and not to_force


def _verdict(result: ProbeResult) -> str:
    times = {"ascend": result.ascend_seconds, "portable": result.portable_seconds}
    timed = ", ".join(f"{name} {milliseconds(each)}" for name, each in times.items() if each)
    return "  ".join(filter(None, ["passed" if result.passed else "FAILED", timed, result.detail]))
