"""What speculative decoding promises over many steps, in graphs and on bad input."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

from tests.ut.runner.replacements.cases import (
    CASES,
    NUM_SEEDS,
    SPECULATOR,
    VERIFY,
    assert_same,
    installed,
    scenario_for,
)
from tests.ut.runner.replacements.scenario import (
    CPU,
    buffer_contents,
    draft_logits_cache,
    rejection_sampler,
)
from vllm_ascend_sfa.device.cpu import CpuDevice

GUMBEL_SAMPLE = "sample.gumbel.gumbel_sample"
GREEDY_ARGMAX = "sample.greedy_argmax.greedy_argmax"
NUM_STEPS, TEMPERATURE = 3, 0.7

# Row t is the distribution of the token after t. Each model rules out a token that the other likes.
TARGET = torch.tensor(
    [[0.5, 0.3, 0.2, 0.0], [0.1, 0.2, 0.3, 0.4], [0.25, 0.25, 0.1, 0.4], [0.6, 0.0, 0.3, 0.1]]
)
DRAFT = torch.tensor(
    [[0.2, 0.4, 0.1, 0.3], [0.4, 0.3, 0.3, 0.0], [0.25, 0.25, 0.1, 0.4], [0.5, 0.2, 0.1, 0.2]]
)
VOCAB_SIZE = len(TARGET)


class Verifier:
    """Seeded requests that each bring `NUM_STEPS` drafts."""

    def __init__(self, num_reqs, temperature=TEMPERATURE):
        states = RequestState(num_reqs, 8, 8, NUM_STEPS, VOCAB_SIZE, CPU)
        config = SimpleNamespace(reasoning_config=None)
        self.sampler = Sampler(config, num_reqs, VOCAB_SIZE, CPU, states)
        for row in range(num_reqs):
            self.sampler.add_request(row, SamplingParams(temperature=temperature, seed=row))
        self.sampler.apply_staged_writes()
        self.reqs = torch.arange(num_reqs)
        self.cache = draft_logits_cache(num_reqs, NUM_STEPS, VOCAB_SIZE)

    def draw_draft(self, logits, positions, step):
        states = self.sampler.sampling_states
        return installed(GUMBEL_SAMPLE)(
            logits,
            self.reqs,
            states.temperature.gpu,
            states.seeds.gpu,
            positions,
            apply_temperature=True,
            is_drafting=True,
            logits_cache=self.cache.values,
            logits_cache_col=torch.tensor(step),
        )

    def verify(self, logits, inputs, first_positions, uses_draft_logits):
        offsets = torch.arange(NUM_STEPS + 1, dtype=torch.int32)
        _, sampled, num_sampled = installed(VERIFY)(
            rejection_sampler(self.sampler, NUM_STEPS),
            logits.flatten(0, 1),
            self.cache if uses_draft_logits else None,
            inputs.flatten().int(),
            (first_positions[:, None] + offsets).flatten(),
            torch.arange(len(self.reqs) + 1, dtype=torch.int32) * len(offsets),
            self.reqs,
            self.reqs.numpy(),
            self.reqs.repeat_interleave(len(offsets)),
            offsets.repeat(len(self.reqs)),
            np.zeros(len(self.reqs)),
        )
        return sampled, num_sampled


@pytest.mark.parametrize("draft_sample_method", ["greedy", "probabilistic"])
def test_emitted_tokens_follow_the_target_distribution(draft_sample_method):
    """Generates from a Markov chain. Positions advance as in the runner, so reused noise shows."""
    num_reqs, is_probabilistic = 500, draft_sample_method == "probabilistic"
    verifier, generator = Verifier(num_reqs), torch.Generator().manual_seed(0)
    target_logits, draft_logits = TARGET.log() * TEMPERATURE, DRAFT.log() * TEMPERATURE
    last, positions = verifier.reqs % VOCAB_SIZE, torch.zeros(num_reqs, dtype=torch.int64)
    steps = torch.arange(NUM_STEPS + 1)
    counts = torch.zeros(NUM_STEPS + 1, VOCAB_SIZE, VOCAB_SIZE)

    for _ in range(60):
        tokens = [last]
        for step in range(NUM_STEPS):
            logits = draft_logits[tokens[-1]]
            if is_probabilistic:
                tokens.append(verifier.draw_draft(logits, positions + step, step))
            else:
                tokens.append(installed(GREEDY_ARGMAX)(logits))
        inputs = torch.stack(tokens, dim=1)
        logits = target_logits[inputs]
        num_real = torch.randint(0, 4 * NUM_STEPS, (num_reqs, 1), generator=generator)
        inputs[steps > num_real] = -1
        sampled, num_sampled = verifier.verify(logits, inputs, positions, is_probabilistic)

        is_emitted = steps < num_sampled[:, None]
        previous = torch.cat((last[:, None], sampled[:, :-1]), dim=1)
        cells = steps.expand_as(sampled), previous, sampled
        counts.index_put_(cells, is_emitted.float(), accumulate=True)
        last, positions = sampled[verifier.reqs, num_sampled - 1], positions + num_sampled

    draws = counts.sum(dim=2, keepdim=True)
    assert draws.sum(dim=1).min() > 500
    standard_error = (draws * TARGET * (1 - TARGET)).sqrt()
    assert ((counts - draws * TARGET).abs() <= 4 * standard_error).all()


def test_greedy_drafts_do_not_change_what_a_seed_gives():
    """Nor does their number, which the scheduler may lower for the sake of other requests."""
    num_reqs, length = 50, 12
    verifier, generator = Verifier(num_reqs), torch.Generator().manual_seed(0)
    states, reqs = verifier.sampler.sampling_states, verifier.reqs
    plain = [reqs % VOCAB_SIZE]
    for position in range(length * (NUM_STEPS + 1)):
        settings = reqs, states.temperature.gpu, states.seeds.gpu, torch.full_like(reqs, position)
        plain.append(installed(GUMBEL_SAMPLE)(TARGET.log()[plain[-1]], *settings, True, False))
    plain, steps = torch.stack(plain, dim=1), torch.arange(NUM_STEPS + 1)

    positions = torch.zeros_like(reqs)
    for _ in range(length):
        tokens = [plain[reqs, positions]]
        for _ in range(NUM_STEPS):
            tokens.append(TARGET[tokens[-1]].argmax(dim=1))
        inputs = torch.stack(tokens, dim=1)
        logits = TARGET.log()[inputs]
        inputs[steps > torch.randint(0, 2 * NUM_STEPS, (num_reqs, 1), generator=generator)] = -1
        sampled, num_sampled = verifier.verify(logits, inputs, positions, uses_draft_logits=False)
        is_emitted = steps < num_sampled[:, None]
        expected = plain.gather(1, positions[:, None] + 1 + steps)
        assert torch.equal(sampled[is_emitted], expected[is_emitted])
        positions += num_sampled
    assert positions.float().mean() > 1.5 * length


def test_a_draft_that_equals_the_target_is_always_accepted():
    verifier = Verifier(200)
    logits, positions = TARGET[1].log().expand(200, -1), torch.zeros(200, dtype=torch.int64)
    drafts = [verifier.draw_draft(logits, positions + step, step) for step in range(NUM_STEPS)]
    inputs = torch.stack([positions, *drafts], dim=1)

    all_logits = logits.expand(NUM_STEPS + 1, -1, -1).transpose(0, 1)
    sampled, num_sampled = verifier.verify(all_logits, inputs, positions, uses_draft_logits=True)
    assert (num_sampled == NUM_STEPS + 1).all()
    assert torch.equal(sampled[:, :-1], inputs[:, 1:])


def test_an_empty_residual_yields_a_token_that_the_target_allows():
    verifier = Verifier(8, temperature=1)
    logits = torch.tensor([0, 0, 0.5, 0.5]).log().expand(8, NUM_STEPS + 1, -1)
    verifier.cache.values.copy_(logits[:, 1:])
    impossible = torch.ones(8, NUM_STEPS + 1)

    sampled, num_sampled = verifier.verify(logits, impossible, verifier.reqs, True)
    assert (num_sampled == 1).all()
    assert (sampled[:, 0] >= 2).all()


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
@pytest.mark.parametrize("uses_draft_logits", [False, True])
def test_a_broken_request_yields_tokens_and_spares_the_others(value, uses_draft_logits):
    verifier = Verifier(3)
    inputs = torch.tensor([[0, 1, 2, 3]] * 3)
    logits = torch.eye(VOCAB_SIZE).roll(1, dims=1).log()[inputs]
    logits[1] = verifier.cache.values[1] = value

    sampled, num_sampled = verifier.verify(logits, inputs, verifier.reqs, uses_draft_logits)
    assert sampled[::2].tolist() == [[1, 2, 3, 0]] * 2
    assert num_sampled[::2].tolist() == [4, 4]
    assert num_sampled[1] >= 1 and ((sampled[1] >= 0) & (sampled[1] < VOCAB_SIZE)).all()


def replayed(function):
    """`function` as a graph, captured while its tensors held zeros: step 0 of a greedy batch."""

    def call(*args, **kwargs):
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        tensors += [t for b in leaves if isinstance(b, InputBuffers) for t in buffer_contents(b)]
        contents = [tensor.clone() for tensor in tensors]
        torch._foreach_zero_(tensors)
        graph = CpuDevice().new_graph()
        with graph.capture():
            result = function(*args, **kwargs)
        torch._foreach_copy_(tensors, contents)
        graph.replay([])
        return result

    return call


@pytest.mark.parametrize("name", [GUMBEL_SAMPLE, f"{SPECULATOR}.update_draft_inputs"])
def test_a_replayed_draft_step_matches_vllm(name, interpreted):
    call = replayed(installed(name))
    results = [CASES[name](scenario_for(name, seed), call) for seed in range(NUM_SEEDS[name])]
    assert_same(results, interpreted["vllm"][0][name])


def test_a_replayed_greedy_draft_is_the_first_likeliest_token():
    logits = torch.tensor([[0, 1, 2, 2], [3, 1, 0, -torch.inf]])
    assert replayed(installed(GREEDY_ARGMAX))(logits).tolist() == [2, 0]


def test_an_idle_rank_drafts_without_touching_the_cached_logits():
    cache = torch.arange(2.0 * NUM_STEPS * VOCAB_SIZE).view(2, NUM_STEPS, -1).bfloat16()
    before = cache.clone()
    tokens = replayed(installed(GUMBEL_SAMPLE))(
        DRAFT.log().bfloat16(),
        torch.full((len(DRAFT),), -1),
        temperature=torch.full((2,), 50.0),
        seed=torch.arange(2),
        pos=torch.arange(len(DRAFT)),
        apply_temperature=True,
        is_drafting=True,
        logits_cache=cache,
        logits_cache_col=torch.tensor(1),
    )
    assert tokens.tolist() == [1, 0, 3, 0]
    assert torch.equal(cache, before)
