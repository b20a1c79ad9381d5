"""The operators for the model that is being built."""

from vllm.config import VllmConfig

from vllm_ascend_sfa.ops.contract import Operators
from vllm_ascend_sfa.ops.selection import portable_operators


def operators_for(config: VllmConfig) -> Operators:
    return portable_operators()
