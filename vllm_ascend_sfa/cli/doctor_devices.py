"""The part of `vllm-ascend-sfa doctor` that needs a working torch."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from vllm_ascend_sfa.cache.formats import FP8
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.ops.portable import PORTABLE
from vllm_ascend_sfa.ops.probes import GraphFactory, ProbeResult, probe_operator
from vllm_ascend_sfa.ops.selection import choose_operator, portable_operators
from vllm_ascend_sfa.ops.shapes import OperatorShapes
from vllm_ascend_sfa.options.additional import PORTABLE_OPERATORS_KEY

if TYPE_CHECKING:
    from vllm_ascend_sfa.device.npu import NpuDevice

Show = Callable[[str, str], None]


def describe_cpu(show: Show) -> bool:
    show("devices", f"CPU, {len(os.sched_getaffinity(0))} cores; no NPU test was run")
    for name, source in portable_operators().sources.items():
        show(name, source)
    return True


def examine_npu(show: Show) -> bool:
    from vllm_ascend_sfa.device.npu import NpuDevice, cann_version, device_count

    npu = NpuDevice()
    try:
        show("CANN", cann_version() or "version unknown")
        show("devices", f"{device_count()} x {npu.name(0)}")
        npu.prepare_environment(graphs=False)
        device = npu.activate(0)
        show("tested on", f"NPU 0, {npu.chip()}, {npu.total_memory(0) / 2**30:.1f} GiB")
    except (ConfigurationError, RuntimeError) as error:
        show("tested on", f"FAILED: {error}")
        return False
    graphs_work = _test_graph(npu, device, show)
    new_graph = npu.new_graph if graphs_work else None
    operators_work = _test_operators(npu.chip(), device, new_graph, show)
    return _test_sampling(device, show) and operators_work and graphs_work


def _test_graph(npu: "NpuDevice", device: torch.device, show: Show) -> bool:
    try:
        npu.prepare_environment(graphs=True)
        eager, replayed = _time_small_graph(npu, device)
    except (ConfigurationError, RuntimeError) as error:
        show("graph", f"FAILED: {error}")
        show("remedy", "serve with --enforce-eager")
        return False
    show("graph", f"passed  replay {_milliseconds(replayed)}, eager {_milliseconds(eager)}")
    return True


@torch.inference_mode()
def _time_small_graph(npu: "NpuDevice", device: torch.device) -> tuple[float, float]:
    """Seconds for an eager run and for a replay, which must see the changed input."""
    x = torch.ones(64, 64, dtype=torch.bfloat16, device=device)

    def forward() -> torch.Tensor:
        return (x @ x + x).relu()

    def timed(run: Callable[[], object]) -> float:
        npu.synchronize()
        start = time.perf_counter()
        run()
        npu.synchronize()
        return time.perf_counter() - start

    forward()
    graph = npu.new_graph()
    with graph.capture():
        out = forward()
    for value in (0.5, 0.25):
        x.fill_(value)
        seconds = timed(forward), timed(lambda: graph.replay([]))
        if not torch.equal(out.cpu(), forward().cpu()):
            raise RuntimeError("a replay differs from the eager run")
    return seconds


def _test_operators(
    chip: str, device: torch.device, new_graph: GraphFactory | None, show: Show
) -> bool:
    int8 = OperatorShapes.typical()
    tests = [(name, name, int8) for name in PORTABLE]
    if chip == "950":
        fp8 = replace(int8, main_c8=FP8, indexer_c8=FP8)
        tests += [(f"{name}, fp8", name, fp8) for name in PORTABLE if fp8.c8_dtype(name)]

    to_force, all_checked = [], True
    for label, name, shapes in tests:
        source = choose_operator(name, shapes, chip, device, new_graph=new_graph).source
        result = probe_operator(name, shapes, chip, device, new_graph)
        show(label, f"{source:<10}{_verdict(result)}")
        if result.portable_failed:
            all_checked = False
        # What start-up already keeps portable needs no remedy.
        elif not result.passed and source != "portable":
            to_force.append(name)
    if to_force:
        option = json.dumps({PORTABLE_OPERATORS_KEY: to_force}, separators=(",", ":"))
        show("remedy", f"serve with --additional-config '{option}'")
    return all_checked and not to_force


def _test_sampling(device: torch.device, show: Show) -> bool:
    """The sampler's random numbers rely on integers that wrap around as a CPU's do."""
    from vllm_ascend_sfa.worker.kernels.noise import acceptance_noise, gumbel_noise

    def draw(where: torch.device) -> torch.Tensor:
        seeds = torch.tensor([0, -1, 2**62 + 12345], device=where)
        positions = torch.tensor([0, 7, 2**20], device=where)
        noise = gumbel_noise(seeds, positions, 4096, use_fp64=False).flatten()
        return torch.cat([noise, acceptance_noise(seeds, positions)]).cpu()

    try:
        if not torch.allclose(draw(device), draw(torch.device("cpu")), rtol=1e-2, atol=1e-2):
            raise RuntimeError("its random numbers differ from the host's")
    except RuntimeError as error:
        show("sampling", f"FAILED: {error}. Only a temperature of 0 is safe")
        return False
    show("sampling", "passed")
    return True


def _verdict(result: ProbeResult) -> str:
    parts = ["passed" if result.passed else "FAILED"]
    if result.ascend_seconds is not None and result.portable_seconds is not None:
        ascend, portable = map(_milliseconds, (result.ascend_seconds, result.portable_seconds))
        parts.append(f"ascend {ascend}, portable {portable}")
    return "  ".join([*parts, result.detail]).rstrip()


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms"
