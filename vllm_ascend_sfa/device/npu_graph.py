"""Moved to `device.npu.graph`."""

from vllm_ascend_sfa.device.npu.graph import NpuGraph

__all__ = ["NpuGraph"]
