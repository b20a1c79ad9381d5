import os

import pytest

from vllm_ascend_sfa.device.npu.environment import prefer_vector_core_collectives

MODE = "HCCL_OP_EXPANSION_MODE"


@pytest.mark.parametrize(
    ("chip", "given", "expected"),
    [("A2", None, "AIV"), ("A3", None, "AIV"), ("950", None, None), ("A3", "AI_CPU", "AI_CPU")],
)
def test_collectives_default_to_the_vector_cores_of_a2_and_a3(monkeypatch, chip, given, expected):
    monkeypatch.setattr(os, "environ", {MODE: given} if given else {})
    prefer_vector_core_collectives(chip, pipelined=False)
    assert os.environ.get(MODE) == expected
