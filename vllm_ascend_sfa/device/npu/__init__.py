"""Ascend NPUs, through torch_npu."""

from vllm_ascend_sfa.device.npu.device import NpuDevice, cann_version, device_count

__all__ = ["NpuDevice", "cann_version", "device_count"]
