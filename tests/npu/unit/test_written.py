"""The proof that every parameter was loaded goes over all weights, so it needs the AI Core."""

import pytest
import torch

from tests.dry_npu import card
from tests.ut.settings.refusal import refused
from vllm_ascend_sfa.checkpoint.written import all_written


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_an_unwritten_expert_is_found_on_the_ai_core(dtype):
    stack = torch.empty(4, 8, 16, dtype=dtype, device="npu")
    with card.watching() as calls:
        with all_written({"stack": stack}):
            stack.fill_(torch.finfo(dtype).min)
        with refused("stack", "1 of this rank's 4", "complete"), all_written({"stack": stack}):
            stack[:3].zero_()
    assert calls and not card.faults(calls)
