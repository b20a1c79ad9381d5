"""The devices, and the order of the tests on an NPU."""

import os

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.tools.doctor.collectives import examine_collectives
from vllm_ascend_sfa.tools.doctor.dispatch import examine_dispatch
from vllm_ascend_sfa.tools.doctor.graph import examine_graph
from vllm_ascend_sfa.tools.doctor.operators import examine_operators
from vllm_ascend_sfa.tools.doctor.report import one_line, show
from vllm_ascend_sfa.tools.doctor.runner import examine_runner
from vllm_ascend_sfa.tools.doctor.workload import Workload


def describe_cpu(workload: Workload | None) -> bool:
    show("devices", f"CPU, {len(os.sched_getaffinity(0))} cores; no NPU test was run")
    for label in (workload or Workload.typical(None)).operators:
        show(label, "portable")
    return True


def examine_npu(workload: Workload | None) -> bool:
    from vllm_ascend_sfa.device.npu.device import NpuDevice, cann_version, device_count

    npu = NpuDevice()
    try:
        show("CANN", cann_version() or "version unknown")
        cards = device_count()
        show("devices", f"{cards} x {npu.name(0)}")
        npu.prepare_environment(graphs=False)
        device = npu.activate(0)
        show("tested on", f"NPU 0, {npu.chip()}, {npu.total_memory(0) / 2**30:.1f} GiB")
    except (ConfigurationError, RuntimeError) as error:
        show("tested on", f"FAILED: {one_line(error)}")
        return False
    workload = workload or Workload.typical(npu.chip())
    if workload.ranks_on_host > cards:
        show("note", f"serving this layout takes {workload.ranks_on_host} NPUs on this host")

    if workload.graphs:
        graphs = examine_graph(npu, device)
    else:
        graphs = False
        show("graph", "skipped: this command captures none")
    new_graph = npu.new_graph if graphs else None
    passed = [graphs == workload.graphs]
    try:
        passed.append(examine_operators(workload, npu.chip(), device, new_graph))
    except ConfigurationError:
        passed.append(False)
        show("sampling", "skipped, with the remaining operators: the NPU no longer computes")
    else:
        passed.append(examine_runner(workload.runner, npu, device, new_graph))
    passed.append(examine_collectives(cards, workload.runner, graphs))
    if passed[-1]:
        passed.append(examine_dispatch(workload, npu.chip(), cards, graphs))
    return all(passed)
