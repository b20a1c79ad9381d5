from dataclasses import replace

import pytest

from vllm_ascend_sfa.ops.experts import vendor
from vllm_ascend_sfa.ops.limits import CHIPS
from vllm_ascend_sfa.ops.linear.operands import in_nz, in_rows
from vllm_ascend_sfa.ops.selection import trials, unsupported
from vllm_ascend_sfa.ops.shapes import OperatorShapes


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("size", ["hidden_size", "expert_width"])
def test_4_bit_products_need_an_inner_size_that_is_a_multiple_of_64(size, chip):
    """From `grouped_matmul_tiling.cpp` in CANN's ops-transformer. int8 has no such rule."""
    fits, does_not = (replace(OperatorShapes.typical(), **{size: each}) for each in (192, 96))
    assert unsupported(("run_experts_w4a8", fits), chip) is None
    assert "is 96, and" in unsupported(("run_experts_w4a8", does_not), chip)
    assert unsupported(("run_experts_w8a8", does_not), chip) is None


@pytest.mark.parametrize(
    ("chip", "changes", "run", "prepare"),
    [
        ("A3", {}, vendor.run_experts_w8a8, in_nz),
        ("A2", {"expert_width": 5120}, vendor.run_experts_w8a8, in_nz),
        ("950", {}, vendor.run_experts_w8a8, in_rows),
        ("A3", {"weight_nz_mode": 0}, vendor.run_experts_w8a8_unfused, in_rows),
        ("A3", {"hidden_size": 7176}, vendor.run_experts_w8a8_unfused, in_rows),
    ],
)
def test_int8_experts_are_fused_where_their_layout_allows(chip, changes, run, prepare):
    use = "run_experts_w8a8", replace(OperatorShapes.typical(), **changes)
    first = next(trial.candidate for trial, broken in trials(use, chip) if not broken)
    assert (first.run, first.prepare) == (run, prepare)
