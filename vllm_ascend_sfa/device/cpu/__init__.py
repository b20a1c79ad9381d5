"""CPU ranks: the device on which the mathematics is tested."""

from vllm_ascend_sfa.device.cpu.device import CpuDevice
from vllm_ascend_sfa.device.cpu.graph import CpuGraph

__all__ = ["CpuDevice", "CpuGraph"]
