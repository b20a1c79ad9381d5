"""The offline `LLM` refuses what the server's routes do. tests/e2e/request_suite.py has those."""

import pytest
from vllm.platforms import current_platform
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_ascend_sfa.errors import ConfigurationError


@pytest.mark.parametrize(
    ("method", "arguments", "feature"),
    [
        ("sleep", (), "sleep mode"),
        ("sleep", (2,), "sleep mode"),
        ("release_kv_cache_memory", (), "sleep mode"),
        ("collective_rpc", ("update_weights",), "replacing weights"),
        ("add_lora", ("adapter",), "LoRA"),
    ],
)
def test_a_call_is_refused_before_it_touches_the_engine(method, arguments, feature):
    current_platform.pre_register_and_update()
    with pytest.raises(ConfigurationError, match=f"does not support {feature}"):
        getattr(LLMEngine, method)(None, *arguments)
