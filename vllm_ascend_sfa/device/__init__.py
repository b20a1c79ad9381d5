"""Memory, streams, collectives and graph primitives of each device. No arithmetic."""

from functools import cache

from vllm_ascend_sfa.device.base import Device
from vllm_ascend_sfa.discovery import choose_device


@cache
def current_device() -> Device:
    """The device that this process serves on."""
    if choose_device().device == "npu":
        from vllm_ascend_sfa.device.npu.device import NpuDevice

        return NpuDevice()
    from vllm_ascend_sfa.device.cpu.device import CpuDevice

    return CpuDevice()
