"""The parts of load balancing that need no second rank."""

from collections import Counter

import pytest
import torch
from vllm.forward_context import set_forward_context

from vllm_ascend_sfa.moe.balancing import _follow_experts
from vllm_ascend_sfa.moe.replicas import PERIOD, StepRows, slot_table
from vllm_ascend_sfa.ops.nz import stored_bytes

EXPERTS = 16


def placement(redundant, seed):
    generator = torch.Generator().manual_seed(seed)
    copies = torch.randint(4, (redundant,), generator=generator)
    experts = torch.cat([torch.arange(EXPERTS), copies])
    return experts[torch.randperm(len(experts), generator=generator)]


@pytest.mark.parametrize("redundant", [0, 1, 7, 48])
def test_an_experts_slots_take_equally_many_turns(redundant):
    experts = placement(redundant, seed=redundant)
    table = slot_table(experts, EXPERTS)
    assert len(table) == (PERIOD if redundant else 1)
    assert (experts[table.long()] == torch.arange(EXPERTS)).all()
    for expert, slots in enumerate(table.T.tolist()):
        turns = Counter(slots).values()
        assert len(turns) == (experts == expert).sum() and max(turns) - min(turns) <= 1


@pytest.mark.parametrize(("recording", "expected"), [(True, [1, 1, 1, 1, 0, 0]), (False, [0] * 6)])
def test_only_real_rows_of_a_recorded_step_are_load(make_config, recording, expected):
    rows = StepRows(8, 2, EXPERTS, torch.tensor(5, dtype=torch.int32), torch.tensor(recording))
    with set_forward_context(None, make_config()):
        assert rows.loads(first=3, count=3).tolist() == expected


def test_recorded_loads_stay_with_their_experts():
    old, new = placement(8, seed=1), placement(8, seed=2)
    window = torch.randint(99, (5, 2, len(old)), generator=torch.Generator().manual_seed(0)).int()
    before = window.clone()
    _follow_experts(window[:, 1], old, new)
    assert torch.equal(window[:, 0], before[:, 0])
    for expert in range(EXPERTS):
        now, then = window[:, 1, new == expert], before[:, 1, old == expert]
        assert torch.equal(now.sum(1), then.sum(1))


def test_a_row_of_bytes_is_one_member_of_a_transposed_stack():
    stack = torch.arange(24.0).view(2, 3, 4).mT
    expected, rows = stack[[1, 1]], stored_bytes(stack)
    rows[0].copy_(rows[1])
    assert torch.equal(stack, expected)
    with pytest.raises(ValueError, match="interleaved"):
        stored_bytes(stack.transpose(0, 1))
