from dataclasses import replace

import pytest

from vllm_ascend_sfa.ops.limits import CHIPS
from vllm_ascend_sfa.ops.selection import unsupported
from vllm_ascend_sfa.ops.shapes import OperatorShapes


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("size", ["hidden_size", "expert_width"])
def test_4_bit_products_need_an_inner_size_that_is_a_multiple_of_64(size, chip):
    """From `grouped_matmul_tiling.cpp` in CANN's ops-transformer. int8 has no such rule."""
    fits, does_not = (replace(OperatorShapes.typical(), **{size: each}) for each in (192, 96))
    assert unsupported(("run_experts_w4a8", fits), chip) is None
    assert "is 96, and" in unsupported(("run_experts_w4a8", does_not), chip)
    assert unsupported(("run_experts_w8a8", does_not), chip) is None
