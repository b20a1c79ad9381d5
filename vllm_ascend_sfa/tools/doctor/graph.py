"""Capturing and replaying a small graph."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.tools.doctor.report import milliseconds, one_line, show

if TYPE_CHECKING:
    from vllm_ascend_sfa.device.npu.device import NpuDevice


def examine_graph(npu: "NpuDevice", device: torch.device) -> bool:
    try:
        npu.prepare_environment(graphs=True)
        eager, replayed = _time_small_graph(npu, device)
    except (ConfigurationError, RuntimeError) as error:
        show("graph", f"FAILED: {one_line(error)}")
        show("remedy", "serve with --enforce-eager")
        return False
    show("graph", f"passed  replay {milliseconds(replayed)}, eager {milliseconds(eager)}")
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
