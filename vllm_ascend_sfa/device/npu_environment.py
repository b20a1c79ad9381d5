"""Moved to `device.npu.environment`."""

from vllm_ascend_sfa.device.npu.environment import refuse_settings_that_break_graphs

__all__ = ["refuse_settings_that_break_graphs"]
