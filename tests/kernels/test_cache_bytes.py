"""The unchanged kernel files, under ASan and UBSan, against the portable operators and formulas."""

import random
import struct

import pytest
import torch
from torch import Tensor

from tests.kernels.build import ARCH_950, ARCH_A2_A3
from tests.kernels.cases import (
    INDEXER,
    KERNELS,
    MAIN,
    differing_bytes,
    make_arguments,
    mixed_slots,
    paged_slots,
    plain_write,
    portable_result,
)
from tests.kernels.kit import RuleViolation, copies, host_kernel

FLOATS = (torch.bfloat16, torch.float16)
SLOT_DTYPES = (torch.int32, torch.int64)

each_kernel = pytest.mark.parametrize("kernel", KERNELS)
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
each_slot_dtype = pytest.mark.parametrize("slot_dtype", SLOT_DTYPES, ids=str)
each_arch = pytest.mark.parametrize("arch", [ARCH_A2_A3, ARCH_950])


def run(kernel: str, arguments: list[Tensor], cores: int, arch: int = ARCH_A2_A3) -> list[Tensor]:
    result = copies(arguments)
    host_kernel(kernel, arch, sanitized=True)(*plain_write(kernel, result), cores=cores)
    return result


def assert_equals_portable(
    kernel: str, arguments: list[Tensor], cores: int, arch: int = ARCH_A2_A3
) -> None:
    actual = run(kernel, arguments, cores, arch)
    assert differing_bytes(actual, portable_result(kernel, arguments)) == 0


def write_tiles(kernel: str, tiles: Tensor) -> tuple[Tensor, Tensor]:
    """The stored values and scale bits of a multiple of four tiles, written from slot 0 on."""
    values = tiles.view(-1, 512 if kernel == MAIN else 128)
    arguments = make_arguments(kernel, torch.arange(len(values)), len(values), values=values)
    result = run(kernel, arguments, cores=2)
    if kernel == INDEXER:
        return result[2], result[3].view(torch.int16)
    cache = result[3]
    return cache[:, :512].reshape(-1, 128), cache[:, 640:].flatten().view(torch.int32)


def scale_bits(kernel: str, scale: float) -> int:
    return int.from_bytes(struct.pack("<f" if kernel == MAIN else "<e", scale), "little")


@each_kernel
@pytest.mark.parametrize("cores", [1, 2, 3, 7, 16, 31, 40, 47, 48])
def test_core_counts(kernel, cores):
    choose = random.Random(cores)
    tokens = choose.randrange(1, 500)
    num_slots = tokens + choose.randrange(1, 300)
    slots = mixed_slots(tokens, num_slots, choose.choice(SLOT_DTYPES), seed=cores)
    arguments = make_arguments(kernel, slots, num_slots, choose.choice(FLOATS))
    assert_equals_portable(kernel, arguments, cores)


@each_kernel
@each_slot_dtype
@pytest.mark.parametrize(
    "tokens", [0, 1, 2, 15, 16, 17, 63, 64, 65, 129, 1024, 1025, 2047, 2048, 2049]
)
def test_token_counts_around_batches_and_windows(kernel, slot_dtype, tokens):
    slots = torch.arange(1, tokens + 1, dtype=slot_dtype)
    # A window holds 1,024 or 2,048 slots. Only the rows near its edges need to be live.
    slots[200 : max(tokens - 100, 0)] = -1
    assert_equals_portable(kernel, make_arguments(kernel, slots, tokens + 1), cores=1)


@each_kernel
@pytest.mark.parametrize(
    ("dtype", "slot_dtype", "cores", "arch"),
    [
        (torch.bfloat16, torch.int64, 48, ARCH_A2_A3),
        (torch.float16, torch.int32, 1, ARCH_A2_A3),
        (torch.bfloat16, torch.int32, 72, ARCH_950),
    ],
)
def test_8192_tokens_at_random_slots(kernel, dtype, slot_dtype, cores, arch):
    arguments = make_arguments(kernel, mixed_slots(8192, 9001, slot_dtype), 9001, dtype)
    assert_equals_portable(kernel, arguments, cores, arch)


@each_kernel
@pytest.mark.parametrize(("dcp_size", "interleave"), [(1, 1), (2, 1), (4, 16), (8, 128)])
def test_paged_prefill_and_decode(kernel, dcp_size, interleave):
    requests = [range(37, 1100), range(900, 901), range(128, 129), range(5, 300)]
    slots, num_slots = paged_slots(requests, dcp_size, interleave)
    assert_equals_portable(kernel, make_arguments(kernel, slots, num_slots), cores=40)


@each_kernel
def test_live_tokens_far_apart(kernel):
    slots = torch.full((4200,), -1)
    slots[[0, 1024, 2048, 3073, 4098]] = torch.arange(1, 6)
    assert_equals_portable(kernel, make_arguments(kernel, slots, 8), cores=1)


@each_kernel
@each_slot_dtype
@pytest.mark.parametrize("num_slots", [0, 5])
def test_dead_slots_write_nothing(kernel, slot_dtype, num_slots):
    limits = torch.iinfo(slot_dtype)
    dead = [-1, -2, num_slots, num_slots + 1, limits.min, limits.max, limits.min + 1]
    arguments = make_arguments(kernel, torch.tensor(dead, dtype=slot_dtype), num_slots)
    assert differing_bytes(run(kernel, arguments, cores=3), arguments) == 0


@each_kernel
@each_float
@each_arch
def test_every_16_bit_value_as_a_maximum(kernel, dtype, arch):
    """Every exponent, with subnormals, infinities and NaNs, each beside smaller values."""
    generator = torch.Generator().manual_seed(0)
    # Between them the two kernels, which share the quantiser, see every magnitude.
    largest = torch.arange(KERNELS.index(kernel), 0x8000, 2).unsqueeze(1)
    below = torch.randint(0, 3000, (len(largest), 128), generator=generator)
    below.scatter_(1, largest // 2 % 128, 0)
    signs = torch.randint(0, 2, below.shape, generator=generator) * -0x8000
    tiles = ((largest - below).clamp(min=0) + signs).to(torch.int16).view(dtype)
    values = tiles.view(-1, 512 if kernel == MAIN else 128)
    slots = torch.arange(1, len(values) + 1)
    arguments = make_arguments(kernel, slots, len(values) + 1, values=values)
    assert_equals_portable(kernel, arguments, cores=4, arch=arch)


@each_kernel
@each_float
def test_ties_go_to_even_and_a_zero_tile_is_zero(kernel, dtype):
    tiles = torch.zeros(4, 128, dtype=dtype)
    tiles[0, :7] = torch.tensor([63.5, -1.25, 0.75, 0.25, -0.25, 1.75, -63.5])
    tiles[2] = -0.0
    tiles[3, 127] = -254
    expected = torch.zeros(4, 128, dtype=torch.int8)
    expected[0, :7] = torch.tensor([127, -2, 2, 0, 0, 4, -127])
    expected[3, 127] = -127

    values, scales = write_tiles(kernel, tiles)

    assert torch.equal(values, expected)
    assert scales.tolist() == [scale_bits(kernel, scale) for scale in (0.5, 0, 0, 2)]


@each_kernel
@each_float
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_a_non_finite_tile_reads_back_as_nan_and_spares_its_neighbours(kernel, dtype, bad):
    tiles = torch.full((4, 128), 127, dtype=dtype)
    tiles[1, 3] = tiles[2, 127] = bad

    values, scales = write_tiles(kernel, tiles)

    nan, one = (0x7FC00000 if kernel == MAIN else 0x7E00), scale_bits(kernel, 1)
    assert scales.tolist() == [one, nan, nan, one]
    assert values.tolist() == [[127] * 128, [0] * 128, [0] * 128, [127] * 128]


def test_the_indexer_scale_saturates_but_the_division_does_not():
    tiles = torch.full((4, 128), 2.0**38, dtype=torch.bfloat16)
    tiles[:, 0] = 127 * 2.0**36

    values, scales = write_tiles(INDEXER, tiles)

    assert values.tolist() == [[127] + [4] * 127] * 4
    assert scales.tolist() == [scale_bits(INDEXER, 65504)] * 4


@each_kernel
def test_a_slot_named_twice_is_reported_as_a_race(kernel):
    with pytest.raises(RuleViolation, match="two copies write the same bytes"):
        run(kernel, make_arguments(kernel, torch.tensor([3, 3]), 8), cores=2)
