"""What precedes the attention where no kernel of ours is built."""

from dataclasses import replace

import pytest
import torch

from tests.dry_npu import card
from tests.npu.unit.test_adapters import assert_same, through_npu, to_npu
from tests.ut.ops.ascend.calls import NARROW, PORTABLE, STOCK, arguments_of
from tests.ut.steps import row_bytes
from vllm_ascend_sfa.ops.per_step import remembering
from vllm_ascend_sfa.ops.prolog import vendor
from vllm_ascend_sfa.ops.prolog.arguments import Rope

ROTATE = "rotate_indexer_heads"


def second_layers_launches(name, arguments):
    results = {}

    def memory(name, source, compute):
        return results[name] if name in results else results.setdefault(name, compute())

    with remembering(memory):
        STOCK[name](*arguments)
        with card.watching() as launches:
            STOCK[name](*arguments)
    return [call.kernel for call in launches.elements()]


def test_a_later_layer_writes_with_one_launch_for_each_plane():
    arguments = to_npu(arguments_of("write_rows"))
    assert second_layers_launches("write_rows", arguments) == ["ScatterNdUpdate"] * 2


@pytest.mark.parametrize(("interleaved", "spread"), [(False, False), (False, True), (True, True)])
def test_a_later_layer_turns_the_indexers_heads_in_one_launch(interleaved, spread):
    arguments = *to_npu(arguments_of(ROTATE)[:3]), interleaved, spread
    assert len(second_layers_launches(ROTATE, arguments)) == 1 + spread


@pytest.mark.parametrize("interleaved", [False, True])
def test_heads_of_more_tokens_than_the_vendors_batch_limit(interleaved):
    x, cos, sin = (each.repeat_interleave(125, 0) for each in arguments_of(ROTATE)[:3])
    expected = PORTABLE[ROTATE](x.clone(), cos, sin, interleaved, True)
    assert_same(through_npu(STOCK[ROTATE], x, cos, sin, interleaved, True), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_step_may_have_more_rows_than_the_cache(dtype):
    def stored(store):
        shapes = replace(NARROW["store_latent"], dtype=dtype)
        rows, weight, epsilon, rope, _, cache = arguments_of("store_latent", shapes)
        rows, *rope = (each.repeat(10, 1) for each in (rows, *rope))
        slots = torch.full((80,), -1, dtype=torch.int32)
        slots[[2, 63, 64, 77, 79]] = slots.new_tensor([9, 63, 1, 64, 30])
        store(rows, weight, epsilon, Rope(*rope), slots, cache)
        return row_bytes(cache)[1:].view(dtype)

    ours = stored(lambda *arguments: through_npu(vendor.store_latent, *arguments))
    assert (ours.any(1).nonzero().flatten() + 1).tolist() == [1, 9, 30, 63]
    assert_same(ours, stored(PORTABLE["store_latent"]))
