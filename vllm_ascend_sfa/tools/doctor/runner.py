"""The sampler and the runner's other replacements on the NPU, against the host's results."""

import traceback
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from vllm_ascend_sfa import runner
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.device.base import Device
from vllm_ascend_sfa.ops.probes import GraphFactory
from vllm_ascend_sfa.tools.doctor.children import ChildError, run_on_host
from vllm_ascend_sfa.tools.doctor.report import one_line, show
from vllm_ascend_sfa.tools.doctor.workload import RunnerSizes

# Not tensors, which torch_npu warns about when they are unpickled.
Result = tuple[str, np.ndarray]

# Each row, and whether its steps have drafts.
ROWS = {"sampling": False, "speculation": True}
_LOGPROB_ERROR = 1e-3


def examine_runner(
    sizes: RunnerSizes, npu: Device, device: torch.device, new_graph: GraphFactory | None
) -> bool:
    try:
        expected = run_on_host(partial(host_results, sizes))
    except ChildError as error:
        show("sampling", f"FAILED on the host: {one_line(error)}")
        return False
    passed = True
    for row, drafts in ROWS.items():
        try:
            _compare(rehearse(sizes, drafts, npu, device, new_graph), expected[row])
            show(row, f"passed  {len(expected[row])} results are the host's")
        except Exception as error:
            show(row, f"FAILED{_replacement_behind(error)}: {one_line(error)}")
            passed = False
    return passed


def host_results(sizes: RunnerSizes) -> dict[str, list[Result]]:
    cpu = torch.device("cpu")
    return {
        row: list(rehearse(sizes, drafts, current_device(), cpu)) for row, drafts in ROWS.items()
    }


@torch.inference_mode()
def rehearse(
    sizes: RunnerSizes,
    drafts: bool,
    kind: Device,
    device: torch.device,
    new_graph: GraphFactory | None = None,
) -> Iterator[Result]:
    """Set vLLM up as a worker does, and copy each result to the host before the next step."""
    from vllm_ascend_sfa.runner.replacements import register_runner_kernels
    from vllm_ascend_sfa.runner.shims import install_shims
    from vllm_ascend_sfa.tools.doctor.rehearsal import Rehearsal

    register_runner_kernels()
    install_shims(kind)
    torch.compiler.set_stance("force_eager")
    for name, result in Rehearsal(sizes, drafts, device, new_graph).run():
        on_host = result.to("cpu", copy=True)
        yield name, (on_host.float() if on_host.is_floating_point() else on_host).numpy()


def _compare(results: Iterator[Result], expected: list[Result]) -> None:
    """Stops at the first difference, since later steps follow from earlier ones."""
    for (name, actual), (_, wanted) in zip(results, expected, strict=True):
        error = _LOGPROB_ERROR if wanted.dtype == np.float32 else 0
        if actual.shape != wanted.shape or not np.allclose(actual, wanted, error, error):
            raise RuntimeError(f"the {name} differ from the host's")


def _replacement_behind(error: Exception) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if (path := Path(frame.filename)).is_relative_to(Path(runner.__file__).parent):
            return f" in {path.stem}.{frame.name}"
    return ""
