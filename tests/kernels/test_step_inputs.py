"""The kernels of a step's integer work against the portable operators, on the host model."""

import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from tests.kernels.kit import ARCH_950, assert_caught, check, host_kernel, planted
from vllm_ascend_sfa.ops.shapes import OperatorShapes
from vllm_ascend_sfa.ops.step_inputs import OPERATORS, portable

BY_NAME = {operator.name: operator for operator in OPERATORS}
SHAPES = replace(OperatorShapes.typical(), block_size=16, dcp_size=4, interleave=2)


def probe_arguments(name):
    return [case.arguments for case in BY_NAME[name].probe_cases(SHAPES, torch.device("cpu"))]


@pytest.mark.parametrize("name", BY_NAME)
def test_the_probes_cases_with_sanitisers_and_on_a_950(name):
    for kernel in (host_kernel(name, sanitized=True), host_kernel(name, ARCH_950)):
        for arguments in probe_arguments(name):
            check(kernel, getattr(portable, name), arguments)


def random_step(seed):
    """Arguments for every operator: decodes with any number of drafts, and chunks of prompts."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    count, steps, states, max_len = rng.choice([1, 2, 9, 40]), rng.randint(1, 3), 41, 200

    def ints(values, dtype=torch.int32):
        return torch.tensor(list(values), dtype=dtype)

    def drawn(*shape, high=90, dtype=torch.int32):
        return torch.randint(high, shape, generator=generator, dtype=dtype)

    def wide(*shape):
        return drawn(*shape, dtype=torch.int64)

    logits = [rng.randint(1, steps + 1) if seed % 3 else 1 for _ in range(count)]
    queries = [rng.randint(1, 30) if each == 1 and seed % 2 else each for each in logits]
    rows, padding = ints(rng.sample(range(states), count), torch.int64), rng.choice([0, 5])
    starts, logit_starts = (ints([0, *accumulate(each)]) for each in (queries, logits))
    computed, tokens = drawn(states, high=max_len - 30), sum(queries)
    lengths = computed[rows] + ints(queries)
    prefill_len = torch.zeros_like(computed).index_put_((rows,), lengths + drawn(count, high=9) - 6)
    spans = zip(lengths.tolist(), queries, strict=True)
    positions = torch.cat([torch.arange(end - length, end) for end, length in spans])
    num_sampled = ints(rng.randint(0, each) for each in logits)
    num_rejected = (ints(logits) - num_sampled) * (num_sampled > 0)
    verdict, padded = (num_sampled, num_rejected), tokens + padding
    some_gone = torch.where(drawn(count, high=4) == 0, -1, rows)
    dcp_size = rng.choice([1, 2, 3, 16])
    shard = 8, dcp_size, rng.randrange(dcp_size), rng.choice([1, 4, 8])
    table = drawn(states, max_len // 8, high=1 << 27) * (drawn(states, max_len // 8) > 9)
    state = (
        computed,
        wide(states),
        drawn(states, max_len),
        drawn(states, high=max_len),
        drawn(states, 90),
    )
    draft = drawn(states), wide(states) + max_len - 80, wide(states)
    draft_batch, limit = (drawn(states + 1), drawn(states)), int(lengths.max())
    ends = starts[1:].tolist()
    listed = [
        (end - n + at, row, at)
        for row, end, n in zip(rows.tolist(), ends, logits, strict=True)
        for at in range(n)
    ]
    scored, owners, offsets = ints(listed, torch.int64).T.contiguous()
    results = drawn(len(scored)), wide(len(scored))
    return {
        "feed_prompts": (
            *(drawn(states, max_len), prefill_len.clamp(max=max_len), computed, rows, starts),
            *(drawn(padded), drawn(steps, states)),
        ),
        "list_logits": (rows, logit_starts, *results[::-1]),
        "read_scored": (
            drawn(padded),
            positions,
            prefill_len,
            scored,
            owners,
            offsets.int(),
            *results,
        ),
        "count_drafts": (wide(states, steps) % 3 - 1, rows, logit_starts, wide(count), wide(count)),
        "place_tokens": (computed, rows, starts, wide(padded), drawn(states)),
        "feed_tokens": (
            *(wide(states), wide(states, steps), prefill_len, rows, starts, lengths, logit_starts),
            *(drawn(padded), wide(sum(logits))),
        ),
        "find_slots": (table, some_gone, starts, positions, wide(padded), *shard),
        "count_rejected": (num_sampled, prefill_len, rows, lengths, logit_starts, drawn(count)),
        "commit_tokens": (wide(count, 9)[:, : steps + 1], *verdict, some_gone, starts, *state),
        "begin_drafts": (
            *(drawn(tokens), positions, starts, lengths, rows, *verdict, wide(states)),
            *(drawn(states), drawn(padded), wide(padded), *draft_batch, wide(states)),
        ),
        "narrow_drafts": (
            wide(count, steps)[:, 0],
            lengths,
            num_rejected,
            *draft,
            *draft_batch,
            limit,
        ),
        "advance_drafts": (
            *(wide(count), torch.tensor(rng.randrange(steps)), ints([limit])[0]),
            *(wide(states, steps), *draft, drawn(states, high=max_len)),
        ),
    }


@pytest.mark.parametrize("seed", range(24))
def test_any_step(seed):
    for name, arguments in random_step(seed).items():
        check(name, getattr(portable, name), arguments)


# Each must show on the probe's own cases, so that a card's start-up would catch it too.
FAULTS = [
    ("place_tokens", "lengths.fill(n.requests, n.capacity, 0);", "", None),
    ("feed_tokens", "generated >= count", "true", None),
    ("feed_prompts", "if (at >= prompt) continue;", "", None),
    ("feed_prompts", "at < prompt ? history[first + at] : 0", "history[first + at]", None),
    ("list_logits", "logit - first", "logit", None),
    ("read_scored", "offset > 0 && ", "", None),
    ("count_drafts", "logit_starts[request] - 1", "logit_starts[request]", None),
    ("find_slots", "if (page > 0) ", "", None),
    ("find_slots", "local += (turn - run) * n.interleave;", "", None),
    ("count_rejected", "if (is_mid_prefill) num_sampled.set(request, 0);", "", None),
    ("commit_tokens", "if (length + i < n.max_len) ", "", None),
    ("commit_tokens", "    if (row < 0) continue;\n    const int32_t count", "int count", "bounds"),
    ("begin_drafts", "- num_rejected[request] - 1", "- 1", None),
    ("narrow_drafts", "request * n.tokens_stride0]", "request]", None),
    ("advance_drafts", "if (step == n.steps - 1) continue;", "", None),
    ("place_tokens", "  rows.flush_cache();\n  for", "  for", "ache"),
    ("place_tokens", "  rows.flush_cache();\n}", "}", "ache"),
    ("place_tokens", "cores 1", "cores 2", "core"),
]


@pytest.mark.parametrize(("name", "old", "new", "rule"), FAULTS)
def test_a_planted_fault_is_caught(name, old, new, rule):
    arguments = probe_arguments(name)[-1 if name in ("find_slots", "advance_drafts") or rule else 0]
    assert_caught(planted(name, old, new), getattr(portable, name), arguments, rule)
