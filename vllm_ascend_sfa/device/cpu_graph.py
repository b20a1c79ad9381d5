"""Moved to `device.cpu.graph`."""

from vllm_ascend_sfa.device.cpu.graph import CpuGraph

__all__ = ["CpuGraph"]
