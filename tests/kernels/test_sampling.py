"""The kernels of the draw and of the verification, on the host model."""

import pytest
import torch

from tests.kernels.kit import (
    ARCH_950,
    assert_barriers_needed,
    assert_caught,
    check,
    host_kernel,
    noise,
    planted,
)
from vllm_ascend_sfa.ops.sampling import portable
from vllm_ascend_sfa.ops.sampling.arguments import Odds
from vllm_ascend_sfa.ops.sampling.kernels import TILE
from vllm_ascend_sfa.ops.sampling.noise import gumbel_noise, rotated_tokens

GROUP = 64


def random_seeds(count, generator):
    return torch.randint(-(2**63), 2**63 - 1, (count,), generator=generator)


def race_arguments(rows=4, vocab_size=TILE + 75, dtype=torch.bfloat16):
    """The second row is greedy, and has ties. The logits are a slice of wider rows."""
    generator = torch.Generator().manual_seed(vocab_size)
    logits = torch.randn(rows, vocab_size + 3, generator=generator).to(dtype)[:, 3:]
    logits[:, ::7] = -torch.inf
    logits[1::4] = logits[1::4].round()
    tiles = -(-vocab_size // TILE)
    return [
        logits,
        torch.arange(rows) * 2 % 3,
        torch.randint(2**31, (rows,), generator=generator),
        torch.tensor([0.5, 1, 0]),
        random_seeds(3, generator),
        rotated_tokens(tiles * TILE, logits.device),
        noise(rows, tiles * TILE // GROUP, dtype=torch.float32),
        noise(rows, tiles * TILE // GROUP, dtype=torch.int64),
    ]


def portable_race(logits, requests, positions, temperature, seeds, words, scores, tokens):
    noises = gumbel_noise(seeds[requests], positions, logits.shape[1], use_fp64=False)
    noised = logits.float().nan_to_num(torch.inf, torch.inf, -torch.inf)
    noised = noised + noises * (temperature[requests] != 0)[:, None]
    padded = torch.nn.functional.pad(noised, (0, len(words) - logits.shape[1]), value=-torch.inf)
    best = padded.unflatten(1, (-1, GROUP)).max(dim=2)
    scores.copy_(best.values)
    tokens.copy_(best.indices + torch.arange(0, len(words), GROUP))


# Rounding 1 - u costs the inner logarithm up to 2^-25 / u of its value, and u is 1/32 or more.
SCORES = {"best_scores": lambda a, b: torch.testing.assert_close(a, b, rtol=0, atol=4e-6)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("vocab_size", "cores"), [(1, 48), (75, 1), (TILE, 3), (2 * TILE + 1, 5)])
def test_the_race_has_the_portable_winners(vocab_size, cores, dtype):
    check("race_tokens", portable_race, race_arguments(4, vocab_size, dtype), cores, SCORES)


@pytest.mark.parametrize("options", [{"arch": ARCH_950}, {"sanitized": True}], ids=str)
def test_the_race_on_a_950_and_under_sanitisers(options):
    check(host_kernel("race_tokens", **options), portable_race, race_arguments(), close=SCORES)


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_broken_row_has_winners_inside_the_vocabulary(value):
    arguments = race_arguments()
    arguments[0][0], arguments[0][1, 100] = value, value
    check("race_tokens", portable_race, arguments, close=SCORES)


def test_one_row_spreads_over_the_cores_and_is_read_once_by_vector_code():
    vocab_size = 129_280
    counts = check("race_tokens", portable_race, race_arguments(1, vocab_size), close=SCORES)
    assert counts["logits"].read_bytes == 2 * vocab_size
    assert counts.writing_cores == 32
    assert counts.busiest_core_scalar_accesses <= 4 + TILE // GROUP


def test_the_race_needs_each_of_its_barriers():
    assert_barriers_needed("race_tokens", race_arguments(3, 75))


def test_the_races_draws_follow_the_softmax():
    draws, shares = 1500, torch.tensor([0.5, 0.3, 0.0, 0.15, 0.05])
    arguments = race_arguments(draws, len(shares), torch.float32)
    arguments[0][:], arguments[1][:] = shares.log(), 0
    arguments[2] = torch.arange(draws)
    host_kernel("race_tokens")(*arguments)
    error = arguments[-1][:, 0].bincount(minlength=len(shares)) / draws - shares
    assert (error.abs() <= 4 * (shares * (1 - shares) / draws).sqrt()).all()


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ("seed >> 32", "seed >> 31", None),
        ("fold(13)", "fold(12)", None),
        ("0x1p-5f", "0x1p-20f", None),
        ("tile == begin || first == 0", "tile == begin", None),
        ("wrapping_muls(hash, hash, 5,", "Muls(hash, hash, 5,", "overflows"),
        ("Duplicate(scores, -kInfinity, kTile);", "Duplicate(scores, 0.0f, kTile);", None),
        ("synchronize<HardEvent::S_V>(pipe);", "", "race"),
    ],
)
def test_a_fault_in_the_race_is_caught(old, new, rule):
    faulty = planted("race_tokens", old, new)
    assert_caught(faulty, portable_race, race_arguments(), rule, cores=2, close=SCORES)


def verdict_arguments(requests=40, width=4, has_odds=True):
    generator = torch.Generator().manual_seed(requests)
    lengths = torch.randint(1, width + 1, (requests,), generator=generator)
    starts = torch.cat((torch.zeros(1), lengths)).cumsum(0).int()
    rows = int(starts[-1])
    chosen = torch.randint(2, (rows,), generator=generator)
    inputs = torch.randint(-1, 6, (rows,), generator=generator).int()
    inputs = torch.where(inputs > 1, chosen.roll(1).int(), inputs)
    chances = torch.rand(rows, generator=generator) * 1.5
    chances[::11], chances[1::13] = torch.nan, torch.inf
    positions = torch.randint(2**31, (rows,), generator=generator)
    odds = (chances, random_seeds(rows, generator), positions) if has_odds else (None,) * 3
    outputs = noise(requests, width, dtype=torch.int64), noise(requests, dtype=torch.int32)
    return [chosen, inputs, starts, *odds, *outputs]


def portable_verdicts(chosen, inputs, starts, chances, seeds, positions, tokens, counts):
    odds = None if chances is None else Odds(chances, seeds, positions)
    tokens[:], counts[:] = portable.accept_drafts(chosen, inputs, starts, tokens.shape[1], odds)


@pytest.mark.parametrize("has_odds", [False, True])
@pytest.mark.parametrize(("requests", "width"), [(1, 2), (40, 4), (1400, 3), (9, 1)])
def test_the_verdicts_are_the_portable_ones(requests, width, has_odds):
    check("accept_drafts", portable_verdicts, verdict_arguments(requests, width, has_odds))


@pytest.mark.parametrize("options", [{"arch": ARCH_950}, {"sanitized": True}], ids=str)
def test_the_verdicts_on_a_950_and_under_sanitisers(options):
    check(host_kernel("accept_drafts", **options), portable_verdicts, verdict_arguments())


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ("round < 10", "round < 9", None),
        ("if (draft < 0) return false;", "", None),
        ("first + step + 1 < end", "first + step + 1 < sizes_.rows", None),
        ("synchronize<HardEvent::MTE3_S>(*pipe_);", "", "race"),
    ],
)
def test_a_fault_in_the_verdicts_is_caught(old, new, rule):
    faulty = planted("accept_drafts", old, new)
    assert_caught(faulty, portable_verdicts, verdict_arguments(1400, 3), rule)
