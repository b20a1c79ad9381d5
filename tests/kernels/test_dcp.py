"""The kernels of a DCP decode, against plain formulas."""

import pytest
import torch
from torch.testing import assert_close

from tests.kernels.kit import ARCH_950, assert_caught, check, host_kernel, noise, planted
from vllm_ascend_sfa.ops.dcp.kernels import cores_per_token
from vllm_ascend_sfa.ops.dcp.message import pack
from vllm_ascend_sfa.ops.dcp.portable import merge_shards
from vllm_ascend_sfa.ops.quantise import pack_main_rows, unpack_main_rows

BF16, FP16 = torch.bfloat16, torch.float16


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def gather_arguments(
    dtype=BF16, c8=True, dcp=3, interleave=2, top_k=100, block=16, length=900, parts=2
):
    """Requests of two tokens, none and two, and padding. One token has few picks, one none."""
    generator = torch.Generator().manual_seed(1)
    picks = torch.stack([torch.randperm(length, generator=generator)[:top_k] for _ in range(5)])
    picks[0, 0], picks[2, 7:], picks[3] = length - 1, -1, -1
    table = torch.randint(8, (3, -(-length // (block * dcp))), generator=generator)
    rows = normal(8 * block, 576).to(dtype).split(512, 1)
    planes = [pack_main_rows(*rows), None, None] if c8 else [None, *map(torch.clone, rows)]
    outputs = [noise(5, top_k, width, dtype=dtype) for width in (512, 64)]
    outputs += [noise(5, top_k, dtype=torch.int32), noise(5, dtype=torch.int32)]
    batch = picks.int(), torch.tensor([2, 2, 4], dtype=torch.int32), table.int()
    return [*outputs, *batch, *planes, block, dcp, interleave, dcp - 1, parts]


def gather_picks(
    keys, key_ropes, places, counts, picks, ends, table, packed, latents, ropes, *rest
):
    block, dcp, interleave, rank, _ = rest
    if packed is not None:
        latents, ropes = unpack_main_rows(packed, keys.dtype)
    places.fill_(-1)
    for token, positions in enumerate(picks.long()):
        request = int((ends <= token).sum())
        own = positions[(positions >= 0) & (positions // interleave % dcp == rank)]
        own = own if request < len(ends) else own[:0]
        local = own // (interleave * dcp) * interleave + own % interleave
        slots = table[request % len(ends)][local // block] * block + local % block
        counts[token], places[token, : len(own)] = len(own), torch.arange(len(own))
        keys[token, : len(own)], key_ropes[token, : len(own)] = latents[slots], ropes[slots]


@pytest.mark.parametrize("cores", [1, 48])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": FP16, "dcp": 2, "interleave": 1, "top_k": 64, "parts": 1},
        {"c8": False, "dcp": 4, "interleave": 16, "parts": 7},
        {"dcp": 7, "interleave": 3, "block": 96, "top_k": 2048, "length": 2**22},
    ],
    ids=["int8", "int8 to fp16", "bf16", "the longest context"],
)
def test_a_ranks_own_picks_are_gathered_in_order(options, cores):
    check("gather_picks", gather_picks, gather_arguments(**options), cores)


@pytest.mark.parametrize("c8", [True, False], ids=["int8", "bf16"])
@pytest.mark.parametrize("dcp", [2, 16])
def test_the_gather_moves_few_bytes_and_spreads_over_the_cores(dcp, c8):
    parts = cores_per_token(5, dcp)
    sizes = {"top_k": 2048, "block": 128, "length": 131072}
    arguments = gather_arguments(c8=c8, dcp=dcp, interleave=1, parts=parts, **sizes)
    arguments[4][:] = arguments[4][1]
    counts = check("gather_picks", gather_picks, arguments)
    owned = 4 * int((arguments[4][0] % dcp == dcp - 1).sum())
    least = owned * ((656 if c8 else 1152) + 1152) + (4 + 5) * 2048 * 4
    assert counts.moved_bytes() <= 1.1 * least
    assert counts.writing_cores >= 4 * parts > 4


def pack_arguments(dtype=BF16, ranks=6, shares=3, own=24):
    """The second token has no keys, and the third has a NaN."""
    out = normal(4, shares * own, 512).to(dtype)
    largest, total = normal(4, shares * own, seed=1), 1 + normal(4, shares * own, seed=2).abs()
    for each in (out, largest, total):
        each[1], each[2, 0] = torch.nan, torch.nan
    counts = torch.tensor([3, 0, 1, 9], dtype=torch.int32)
    return [out, largest, total, counts, noise(ranks, 4, own, 528, dtype=dtype)]


def pack_partials(out, largest, total, counts, message):
    empty = (counts == 0).unsqueeze(1)
    lse = (largest + total.log()).masked_fill(empty, -torch.inf)
    message.copy_(pack(out.masked_fill(empty.unsqueeze(2), 0), lse, *message.shape[::2]))


def same_message(actual, expected):
    assert_close(actual[..., :512], expected[..., :512], rtol=0, atol=0, equal_nan=True)
    assert_close(*(each.view(torch.float32)[..., 256:] for each in (actual, expected)))


@pytest.mark.parametrize("cores", [1, 48])
@pytest.mark.parametrize("layout", [(6, 3, 24), (16, 16, 8), (2, 1, 128), (2, 2, 1)], ids=str)
def test_each_rank_is_sent_its_heads(layout, cores):
    arguments = pack_arguments(BF16, *layout)
    counts = check("pack_partials", pack_partials, arguments, cores, {"message": same_message})
    assert counts.moved_bytes() <= sum(each.nbytes for each in arguments) * 1.1


def merge_arguments(dtype=BF16, ranks=5):
    out, lse = normal(3, 2 * ranks, 512).to(dtype), 30 * normal(3, 2 * ranks, seed=1) + 200
    out[0], lse[0], lse[2] = 0, -torch.inf, lse[2] / 30
    return [pack(out, lse, ranks, 2).flatten(1, 2), noise(6, 512, dtype=dtype)]


def merge_partials(message, merged):
    merged.copy_(merge_shards(message))


def one_step_apart(actual, expected):
    assert_close(actual, expected, rtol=torch.finfo(actual.dtype).eps, atol=1e-6)


@pytest.mark.parametrize("cores", [1, 48])
@pytest.mark.parametrize(("dtype", "ranks"), [(BF16, 2), (FP16, 5), (BF16, 32)])
def test_results_are_weighed_by_their_log_sum_exp(dtype, ranks, cores):
    arguments = merge_arguments(dtype, ranks)
    counts = check("merge_partials", merge_partials, arguments, cores, {"merged": one_step_apart})
    assert counts.moved_bytes() == sum(each.nbytes for each in arguments)
    assert counts.writing_cores == min(cores, 6)


CALLS = {
    "gather_picks": (gather_picks, gather_arguments, None),
    "pack_partials": (pack_partials, pack_arguments, {"message": same_message}),
    "merge_partials": (merge_partials, merge_arguments, {"merged": one_step_apart}),
}


@pytest.mark.parametrize("name", CALLS)
def test_on_a_950(name):
    portable, arguments, close = CALLS[name]
    check(host_kernel(name, ARCH_950), portable, arguments(), close=close)


@pytest.mark.parametrize(
    ("name", "file", "old", "new", "rule"),
    [
        (
            "gather_picks",
            "shard_slots.h",
            "Sub(runs_, turns_, runs_",
            "Sub(runs_, runs_, runs_",
            None,
        ),
        ("gather_picks", "shard_slots.h", "excess, 1 - count", "excess, -count", None),
        ("gather_picks", "shard_slots.h", "synchronize<HardEvent::V_S>(*pipe_);", "", "race"),
        ("gather_picks", None, "tile % kTilesPerRow * 4", "0", None),
        ("pack_partials", None, "GetValue(token) > 0", "GetValue(token) >= 0", None),
        ("pack_partials", None, "rank += shares", "rank += sizes_.ranks", None),
        ("merge_partials", None, "/*by_maximum=*/true", "false", None),
    ],
)
def test_a_planted_fault_is_caught(name, file, old, new, rule):
    portable, arguments, close = CALLS[name]
    assert_caught(planted(name, old, new, file), portable, arguments(), rule, close=close)


def parted(packed, latent, rope):
    latent[:], rope[:] = packed.transpose(0, 1).split(512, -1)


@pytest.mark.parametrize(("holders", "heads", "cores"), [(1, 40, 1), (3, 1, 48), (2, 8, 5)])
def test_packed_queries_are_parted_token_by_token(holders, heads, cores):
    """The tokens are slices of wider rows."""
    packed = normal(holders, 5, heads + 1, 576).to(BF16)[:, :, 1:]
    for kernel in (host_kernel("part_query", sanitized=True), host_kernel("part_query", ARCH_950)):
        results = [noise(5, holders, heads, width, dtype=BF16) for width in (512, 64)]
        check(kernel, parted, [packed, *results], cores)
