"""Moved to `device.cpu.memory`."""

from vllm_ascend_sfa.device.cpu.memory import PeakMemory, shared_budget, tensor_bytes

__all__ = ["PeakMemory", "shared_budget", "tensor_bytes"]
