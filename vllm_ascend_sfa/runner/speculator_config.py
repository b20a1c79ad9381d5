"""Has vLLM build the plugin's speculator wherever it would build its own for MTP."""

from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

_METHOD = "ascend_sfa_mtp"


class AscendSFASpeculatorConfig(MTPSpeculatorConfig):
    speculator_class = "vllm_ascend_sfa.runner.speculator.AscendSFASpeculator"


def choose_speculator(config: SpeculativeConfig) -> None:
    """A built-in method cannot be registered again, so users' "mtp" becomes a method of ours."""
    register_speculative_method(_METHOD, AscendSFASpeculatorConfig)
    config.custom_method = _METHOD
