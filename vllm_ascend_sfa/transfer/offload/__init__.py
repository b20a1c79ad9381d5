"""Offload to host memory. vLLM decides which blocks go and come back, and this moves them."""

from vllm_ascend_sfa.transfer.offload.connector import OffloadingConnector

__all__ = ["OffloadingConnector"]
