"""The bytes that the caches hold."""

import numpy as np
import pytest
import torch

from tests.ut import formulas
from tests.ut.steps import DTYPES, OPS, poisoned_cache, randn, row_bytes, written_slots
from vllm_ascend_sfa.cache.formats import FP8, indexer_format, main_format
from vllm_ascend_sfa.ops.cache_write import write_indexer, write_main
from vllm_ascend_sfa.ops.quantise import hadamard, unpack_main_rows


def main_rows(latent, rope, dtype=torch.int8):
    cache = poisoned_cache(main_format(dtype), 8, 16)
    slots = torch.arange(len(latent)) + 16
    write_main(OPS, latent, rope, slots, cache)
    return cache[0].flatten(0, 1)[slots]


def indexer_rows(key, dtype=torch.int8):
    cache = poisoned_cache(indexer_format(dtype), 8, 16)
    slots = torch.arange(len(key)) + 16
    write_indexer(OPS, key, slots, cache)
    return [plane.flatten(0, 1)[slots] for plane in cache]


def row_starting(values, width):
    return torch.tensor([values + [0.0] * (width - len(values))])


def of_many_magnitudes(rows, width, dtype):
    return (randn(rows, width) * torch.logspace(-3, 3, rows).unsqueeze(1)).to(dtype)


def test_main_row_of_a_worked_example():
    row = main_rows(row_starting([63.5, -1.25, 0.75], 512), row_starting([1.0], 64))[0]
    assert row[:3].tolist() == [127, -2, 2]
    assert row[512:514].numpy().tobytes() == bytes.fromhex("803f")
    assert row[640:644].numpy().tobytes() == bytes.fromhex("0000003f")


def test_indexer_row_of_a_worked_example():
    rotated = torch.tensor([1.0, 2, 3, 5]) @ hadamard(4).float()
    assert rotated.tolist() == [5.5, -1.5, -2.5, 0.5]
    values, scale = indexer_rows(row_starting(rotated.tolist(), 128))
    assert values[0, :4].tolist() == [127, -35, -58, 12]
    assert scale.item() == pytest.approx(0.04330444, abs=1e-8)


def test_hadamard_entries():
    assert torch.equal(hadamard(128).double(), formulas.HADAMARD)


@pytest.mark.parametrize("dtype", DTYPES)
def test_main_rows_byte_for_byte(dtype):
    latent, rope = of_many_magnitudes(100, 512, dtype), randn(100, 64, seed=1, dtype=dtype)
    steps, scales = formulas.int8_steps(latent.view(100, 4, 128))
    raw_rope = (rope.bfloat16() if dtype == torch.float32 else rope).view(torch.int16).numpy()
    fields = steps, raw_rope.astype("<i2"), scales.astype("<f4")
    expected = np.concatenate([field.reshape(100, -1).view(np.int8) for field in fields], 1)
    np.testing.assert_array_equal(main_rows(latent, rope).numpy(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_indexer_rows_byte_for_byte(dtype):
    key = of_many_magnitudes(100, 128, dtype)
    steps, scales = formulas.int8_steps(key)
    # These keys tell a division by the fp32 scale from one by the stored scale.
    assert (np.rint(key.float().numpy() / scales.astype(np.float16)) != steps).any()
    values, stored_scales = indexer_rows(key)
    np.testing.assert_array_equal(values.numpy(), steps)
    assert stored_scales.numpy().tobytes() == scales.astype("<f2").tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_fp8_rows_byte_for_byte(dtype):
    latent, rope = of_many_magnitudes(100, 512, dtype), randn(100, 64, seed=1, dtype=dtype)
    _, codes, scales = formulas.fp8_steps(latent.view(100, 4, 128))
    raw_rope = (rope.bfloat16() if dtype == torch.float32 else rope).view(torch.int16).numpy()
    fields = codes, raw_rope.astype("<i2"), scales.astype("<f4")
    expected = np.concatenate([field.reshape(100, -1).view(np.uint8) for field in fields], 1)
    np.testing.assert_array_equal(main_rows(latent, rope, FP8).view(torch.uint8), expected)

    values, stored_scales = indexer_rows(latent[:, :128], FP8)
    np.testing.assert_array_equal(values.view(torch.uint8), codes[:, 0])
    assert stored_scales.numpy().tobytes() == scales[:, 0].astype("<f4").tobytes()


def test_fp8_row_of_a_worked_example():
    """The largest value, two ties, the smallest subnormal, and half of that."""
    values, scale = indexer_rows(row_starting([448, 17, -19, 2**-9, 2**-10], 128), FP8)
    assert values.view(torch.uint8)[0, :5].numpy().tobytes() == bytes.fromhex("7e58da0100")
    assert scale.item() == 1


def test_ties_go_to_even():
    ties, rounded = [127, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 126.5], [127, 0, 2, 2, 0, -2, -2, 126]
    assert indexer_rows(row_starting(ties, 128))[0][0, :8].tolist() == rounded
    assert main_rows(row_starting(ties, 512), torch.zeros(1, 64))[0, :8].tolist() == rounded


@pytest.mark.parametrize("dtype", [torch.int8, FP8])
def test_zero_rows_are_zero_bytes(dtype):
    main = main_rows(torch.zeros(1, 512), torch.zeros(1, 64), dtype)
    for plane in (main, *indexer_rows(torch.zeros(1, 128), dtype)):
        assert not plane.view(torch.uint8).any()


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_makes_only_its_own_tile_read_as_nan(fault):
    latent = torch.full((2, 512), 127.0)
    latent[0, 130] = fault
    expected = torch.full((2, 512), 127.0)
    expected[0, 128:256] = torch.nan
    read, _ = unpack_main_rows(main_rows(latent, torch.zeros(2, 64)), torch.bfloat16)
    torch.testing.assert_close(read, expected, rtol=0, atol=0, equal_nan=True)

    values, scales = indexer_rows(latent[:, 128:256])
    assert (values[0] == 0).all() and scales[0].isnan()
    assert (values[1] == 127).all() and scales[1] == 1


def test_indexer_scale_saturates():
    assert indexer_rows(torch.full((1, 128), 1e30))[1].item() == 65504


@pytest.mark.parametrize("slot_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, FP8])
def test_skipped_and_out_of_range_slots_write_nothing(dtype, slot_dtype):
    slots = torch.tensor([-1, 47, 48, -1, 17, 2**31 - 1, -5], dtype=slot_dtype)
    rows = randn(7, 576, dtype=torch.bfloat16)
    main = poisoned_cache(main_format(dtype), 3, 16)
    indexer = poisoned_cache(indexer_format(dtype), 3, 16)
    write_main(OPS, rows[:, :512], rows[:, 512:], slots, main)
    write_indexer(OPS, rows[:, :128], slots, indexer)
    assert written_slots(main) == written_slots(indexer) == [17, 47]
    if dtype == torch.bfloat16:
        assert torch.equal(row_bytes(main)[[47, 17]], rows[[1, 4]].view(torch.uint8))
        assert torch.equal(row_bytes(indexer)[[47, 17]], rows[[1, 4], :128].view(torch.uint8))
