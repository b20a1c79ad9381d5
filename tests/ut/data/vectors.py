"""The recorded outputs of vllm-ascend, as pytest parameters."""

import json
from pathlib import Path

import pytest

_CASES = json.loads(Path(__file__).with_suffix(".json").read_text())["cases"]


def upstream_cases(*kinds):
    """Parametrise a test's `inputs` and `outputs` with every case of these kinds."""
    assert set(kinds) <= {case["kind"] for case in _CASES}
    cases = [
        pytest.param(case["inputs"], case["outputs"], id=case["id"])
        for case in _CASES
        if case["kind"] in kinds
    ]
    return pytest.mark.parametrize(("inputs", "outputs"), cases)
