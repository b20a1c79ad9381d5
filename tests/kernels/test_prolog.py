"""The kernels around the attention, against the compositions of portable operators."""

from collections import defaultdict

import pytest
import torch
from torch import Tensor

from tests.kernels import prolog
from tests.kernels.cases import mixed_slots
from tests.kernels.kit import (
    ARCH_950,
    as_bytes,
    assert_caught,
    barriers,
    check,
    copies,
    host_kernel,
    planted,
)
from tests.kernels.prolog import indexer_query_call, key_call, latent_call, norm_call, query_call

BF16, FP16 = torch.bfloat16, torch.float16
LATENT, KEY, INDEXER_QUERY = "store_latent", "store_indexer_key", "prepare_indexer_query"
QUERY, NORM = "rotate_query", "rms_norm_quantised"
FIRST_OUTPUT = {LATENT: 6, KEY: 6, INDEXER_QUERY: 4, QUERY: 4, NORM: 5}


def nearly_equal(actual: Tensor, expected: Tensor) -> None:
    """Sums in another order move a rare 16-bit rounding, and with it a value by one step.

    The step is that of the row's largest value, because a rope mixes large values into small ones.
    """
    if actual.dtype == torch.int8:
        step = 1
    else:
        step = 2**-7 * expected.float().nan_to_num(0, 0, 0).abs()
        step = step.amax(-1, keepdim=True) if actual.dim() > 1 else step
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    assert ((actual.float() - expected.float()).abs() <= step)[differs].all(), "a value is off"
    assert differs.sum() <= 2 + 0.005 * differs.numel(), "too many values differ"


def nearly_equal_rows(dtype: torch.dtype):
    def compare(actual: Tensor, expected: Tensor) -> None:
        for columns, kind in ((slice(512), torch.int8), (slice(512, 640), dtype)):
            nearly_equal(actual[:, columns].view(kind), expected[:, columns].view(kind))
        nearly_equal(*(rows[:, 640:].view(torch.float32).flatten() for rows in (actual, expected)))

    return compare


def nearly_equal_query(actual: Tensor, expected: Tensor) -> None:
    assert torch.equal(as_bytes(actual[..., :-64]), as_bytes(expected[..., :-64]))
    nearly_equal(actual[..., -64:], expected[..., -64:])


def comparisons(name: str, call: list) -> dict:
    if name == QUERY:
        return {"query": nearly_equal_query}
    outputs = "latent_plane", "rope_plane", "keys", "values", "scales", "normed"
    return dict.fromkeys(outputs, nearly_equal) | {"packed": nearly_equal_rows(call[0].dtype)}


def run(name: str, call: list, cores: int = 48, **build):
    kernel = host_kernel(name, **build)
    return check(kernel, getattr(prolog, name), call, cores, comparisons(name, call))


def calls(dtype: torch.dtype, tokens: int) -> list[tuple[str, list]]:
    """Every path of every kernel."""
    slots = mixed_slots(tokens, 300, torch.int32 if dtype == FP16 else torch.int64)
    both = True, False
    few = -(-tokens // 8)
    return [
        *((LATENT, latent_call(slots, 300, dtype, int8)) for int8 in both),
        *((LATENT, latent_call(slots, 300, dtype, parity=parity)) for parity in (0, 1)),
        *((KEY, key_call(slots, 300, dtype, int8, pairs)) for int8 in both for pairs in both),
        (INDEXER_QUERY, indexer_query_call(few, 64, dtype)),
        (INDEXER_QUERY, indexer_query_call(few, 70, dtype, interleaved=True)),
        (INDEXER_QUERY, indexer_query_call(tokens, 3, dtype, weights=torch.float32)),
        (INDEXER_QUERY, indexer_query_call(few, 32, dtype, int8=False, interleaved=True)),
        (INDEXER_QUERY, indexer_query_call(tokens, 5, dtype, int8=False, weights=torch.float32)),
        *((QUERY, query_call(few, heads, dtype, packed)) for heads in (1, 37) for packed in both),
        *((NORM, norm_call(tokens, width, dtype)) for width in (64, 128, 1536)),
        *((NORM, norm_call(tokens, width, dtype, static=True)) for width in (128, 2048)),
        *((NORM, norm_call(tokens, 192, dtype, static, residual=True)) for static in both),
        *((NORM, norm_call(few, width, dtype, residual=True)) for width in (4096, 4160, 8192)),
        (NORM, norm_call(few, 7168, dtype, static=True, residual=True)),
    ]


@pytest.mark.parametrize(
    ("dtype", "tokens", "cores", "build"),
    [
        (BF16, 0, 48, {}),
        (BF16, 1, 48, {}),
        (FP16, 9, 48, {}),
        (BF16, 150, 1, {}),
        (FP16, 150, 40, {}),
        (BF16, 70, 3, {"arch": ARCH_950}),
        (FP16, 70, 2, {"sanitized": True}),
    ],
    ids=str,
)
def test_every_path_follows_its_composition(dtype, tokens, cores, build):
    for name, call in calls(dtype, tokens):
        run(name, call, cores, **build)


@pytest.mark.parametrize("bad", [0.0, torch.nan, torch.inf])
def test_a_row_of_zeros_or_with_no_number_spares_its_neighbours(bad):
    for name, call in calls(BF16, 40):
        spoilt = copies(call)
        spoilt[0][2] = bad
        results = [copies(call), spoilt]
        for each in results:
            host_kernel(name)(*each)
        slots = call[5] if name in (LATENT, KEY) else torch.arange(len(call[0]))
        for before, after in list(zip(*results, strict=True))[FIRST_OUTPUT[name] :]:
            if torch.is_tensor(before):
                others = torch.arange(len(before)) != slots[2]
                assert torch.equal(as_bytes(before[others]), as_bytes(after[others]))


def test_a_row_with_a_nan_reads_back_as_nan():
    slots = torch.tensor([1, 2])
    latent, key = latent_call(slots, 3), key_call(slots, 3)
    query, norm = indexer_query_call(2, 4), norm_call(2, 192)
    for name, call in ((LATENT, latent), (KEY, key), (INDEXER_QUERY, query), (NORM, norm)):
        call[0][0, ..., 9] = torch.nan
        host_kernel(name)(*call)
    for scales in (latent[6][1:, 640:].view(torch.float32), key[7][1:], query[5], norm[8]):
        assert scales[0].isnan().all() and scales[1].isfinite().all()


def test_the_hadamard_product_of_a_unit_vector_is_a_row_of_sylvesters_matrix():
    call = indexer_query_call(1, 128)
    call[0][0], call[2][:], call[3][:] = torch.eye(128), 1, 0
    host_kernel(INDEXER_QUERY)(*call)
    signs = [[(-1) ** (i & j).bit_count() for j in range(128)] for i in range(128)]
    assert call[4][0].tolist() == [[127 * sign for sign in row] for row in signs]


@pytest.mark.parametrize("slot_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("tokens", "cores"), [(1025, 48), (700, 7), (97, 3)])
def test_cores_that_take_turns_at_tokens_store_each_once(slot_dtype, tokens, cores):
    slots, capacity = mixed_slots(tokens, 1100, slot_dtype), 1100
    run(KEY, key_call(slots, capacity, int8=False), cores)
    run(LATENT, latent_call(slots, capacity, int8=False), cores)
    for parity in (0, 1):
        run(LATENT, latent_call(slots, capacity, parity=parity), cores)


def test_every_barrier_is_needed_on_some_path():
    needed = defaultdict(bool)
    for name in (LATENT, KEY, INDEXER_QUERY, QUERY, NORM):
        own = [call for each, call in calls(BF16, 20) if each == name]
        for place, races in barriers(name, *own).items():
            needed[place] |= races
    assert [place for place, races in needed.items() if not races] == []


SLOTS = torch.arange(1, 41)
ROWS, IO = "float_rows.h", "row_io.h"
# name: (kernel, call, file, old, new, the rule that it breaks or None for wrong values)
FAULTS = {
    "no epsilon": (LATENT, latent_call(SLOTS, 41), ROWS, "epsilon, lanes", "1e-9f, lanes", None),
    "no rounding before the quantisation": (
        LATENT, latent_call(SLOTS, 41), None, "rows_.round();", "", None,
    ),
    "a launch for even slots stores odd ones too": (
        LATENT, latent_call(SLOTS, 41, parity=0), "slot_scanner.h", "parity ^ 1", "2",
        "same 32-byte block",
    ),
    "the mean stays": (
        KEY, key_call(SLOTS, 41), ROWS, "with_each_row<Operation::kSubtract>(statistics_);", "",
        None,
    ),
    "six passes of seven": (KEY, key_call(SLOTS, 41), ROWS, "span = 1", "span = 2", None),
    "the other pairing": (
        INDEXER_QUERY, indexer_query_call(3, 8), None, "interleaved != 0", "interleaved == 0", None,
    ),
    "two cores in a block of scales": (
        INDEXER_QUERY, indexer_query_call(5, 8), None, "kBlockBytes / sizeof(half)", "1",
        "same 32-byte block",
    ),
    "the first token's angles for all": (
        QUERY, query_call(3, 4), None, "kCosines], token", "kCosines], 0", None,
    ),
    "rows taken for dense": (QUERY, query_call(3, 4), IO, "gap_bytes(step)", "0", None),
    "the end of a wide row is left out": (
        NORM, norm_call(2, 7168), ROWS, "fold<kind>(kCovered", "// fold<kind>(kCovered", None,
    ),
    "no zero point": (
        NORM, norm_call(9, 192, static=True), None, "zero_point_, c", "0.0f, c", None,
    ),
    "the step is read before it arrives": (
        NORM, norm_call(9, 192, static=True), None, "synchronize<HardEvent::MTE2_S>(pipe);", "",
        "race in UB",
    ),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    name, call, file, old, new, rule = FAULTS[fault]
    run(name, call)
    faulty = planted(name, old, new, file)
    assert_caught(faulty, getattr(prolog, name), call, rule, close=comparisons(name, call))
