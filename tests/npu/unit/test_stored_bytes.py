"""The views through which experts move between ranks."""

import pytest
import torch
import torch_npu

from tests.dry_npu import card
from vllm_ascend_sfa.ops.nz import as_nz, stored_bytes

_PLAIN, _NZ = 2, 29


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
def test_a_member_of_an_nz_stack_is_copied_with_no_change_of_layout(dtype):
    values = torch.randint(100, (3, 32, 64), generator=torch.Generator().manual_seed(0)).to(dtype)
    stack = as_nz(values.to("npu"))
    rows = stored_bytes(stack)
    assert [torch_npu.get_npu_format(each) for each in (stack, rows)] == [_NZ, _PLAIN]
    assert rows.data_ptr() == stack.data_ptr() and rows.shape == (3, values[0].nbytes)
    with card.watching() as launches:
        rows[0].copy_(rows[2])
    assert {call.kernel for call in launches} <= {"InplaceCopy"}
    assert torch.equal(stack.cpu(), values[[2, 1, 2]])
