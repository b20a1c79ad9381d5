"""The optimised build, and the CPU operators that engine tests run on."""

import mmap

import pytest
import torch

from tests.kernels.cases import (
    INDEXER,
    KERNELS,
    differing_bytes,
    make_arguments,
    mixed_slots,
    plain_write,
    portable_result,
)
from tests.kernels.host_library import RuleViolation, register_host_kernels


@pytest.fixture(params=KERNELS)
def kernel(request):
    return request.param


@pytest.fixture
def operator(kernel):
    register_host_kernels()
    return lambda *tensors: getattr(torch.ops.ascend_sfa, kernel)(*plain_write(kernel, tensors))


@pytest.mark.parametrize("tokens", [0, 1, 300])
def test_it_writes_the_portable_bytes(kernel, operator, tokens):
    arguments = make_arguments(kernel, mixed_slots(tokens, 500, torch.int64), 500)
    expected = portable_result(kernel, arguments)
    operator(*arguments)
    assert differing_bytes(arguments, expected) == 0


def test_a_rule_violation_is_a_python_exception(kernel, operator):
    with pytest.raises(RuleViolation, match="two copies write the same bytes"):
        operator(*make_arguments(kernel, torch.tensor([3, 3]), 8))


def test_a_slot_beyond_4_gib(kernel, operator):
    small = make_arguments(kernel, torch.tensor([1]), 2)
    expected = portable_result(kernel, small)
    first_cache = 2 if kernel == INDEXER else 3
    slot = 2**32 // small[first_cache].shape[1] + 1
    # Untouched pages of an anonymous mapping take no memory.
    caches = [
        torch.frombuffer(mmap.mmap(-1, (slot + 1) * cache[0].nbytes), dtype=cache.dtype).view(
            -1, *cache.shape[1:]
        )
        for cache in small[first_cache:]
    ]

    operator(*small[: first_cache - 1], torch.tensor([slot]), *caches)

    written = [cache[slot:] for cache in caches]
    assert differing_bytes(written, [cache[1:] for cache in expected[first_cache:]]) == 0
