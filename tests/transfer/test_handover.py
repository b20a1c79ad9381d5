"""One rank hands over to one rank: what moves, what is recomputed, and which tickets work."""

import json

import pytest
from vllm import TokensPrompt
from vllm.exceptions import VLLMValidationError

from tests.e2e.drafts import assert_drafts_match_reference, draft_replays, run_with_drafts
from tests.e2e.engines import DRAFT_STEPS, assert_matches_transformers, engine, judge, mtp, replays
from tests.transfer.pairs import Pair, as_prefill, pair
from vllm_ascend_sfa.tools.comparison.recording import greedy_sampling, make_prompts, record

# Three layers and the draft, each with 512 + 64 main values and 128 of the indexer, in fp32.
BYTES_PER_POSITION = 4 * (512 + 64 + 128) * 4
PROMPT, OTHER_PROMPT = make_prompts([300, 300], seed=1)


@pytest.fixture(scope="module")
def running(checkpoint):
    with pair(checkpoint(mtp=True), **mtp()) as running:
        yield running


@pytest.fixture
def both(running):
    running.collective_rpc("longest_query")
    yield running
    running.forget()


def ticket_for(both, tokens, **fields):
    return both.tickets([TokensPrompt(prompt_token_ids=tokens, **fields)])[0]


class Growth:
    def __init__(self, both, name, **labels):
        self._read = lambda: both.counter(name, **labels)
        self._before = self._read()

    def __call__(self):
        return self._read() - self._before


def test_the_decode_computes_only_the_last_position(both):
    lengths = [1, 2, 128, 129, 250, 387]
    hits, moved = Growth(both, "external_prefix_cache_hits"), Growth(both, "handover_bytes")
    run = run_with_drafts(both, make_prompts(lengths), prompt_logprobs=False)
    assert_drafts_match_reference(both, run)
    assert both.collective_rpc("longest_query") == [[1 + DRAFT_STEPS]]
    assert hits() == sum(lengths) - len(lengths)
    assert moved() == hits() * BYTES_PER_POSITION
    assert replays(both) > 0 and min(draft_replays(both)) > 0


def test_control_a_zeroed_prefill_gives_wrong_logprobs(both):
    ticket = ticket_for(both, PROMPT)
    both.prefill.collective_rpc("zero_caches")
    assert not judge(both, [both.recording(ticket, PROMPT)]).passed


def test_the_decode_reads_only_what_its_own_prefix_cache_lacks(both):
    assert_matches_transformers(both, [PROMPT], prompt_logprobs=False)
    own_hits, moved = Growth(both, "prefix_cache_hits"), Growth(both, "handover_bytes")
    assert_matches_transformers(both, [PROMPT + OTHER_PROMPT[:110]], prompt_logprobs=False)
    assert own_hits() == 256
    assert moved() == (409 - 256) * BYTES_PER_POSITION


def test_prompt_logprobs_are_computed_by_the_decode(both):
    moved = Growth(both, "handover_bytes")
    (recording,) = assert_matches_transformers(both, [PROMPT], prompt_logprobs=True)
    assert set(range(len(PROMPT))) <= recording.logprobs.keys()
    assert moved() == 0


def test_every_sample_of_a_request_is_handed_over(both):
    sampling = greedy_sampling(4, prompt_logprobs=False)
    sampling.n, sampling.temperature, sampling.seed = 3, 1.0, 0
    (output,) = both.generate([TokensPrompt(prompt_token_ids=PROMPT)], sampling)
    recordings = []
    for sample in list(output.outputs):
        output.outputs = [sample]
        recordings.append(record(output, greedy=False))
    assert [len(each.answer) for each in recordings] == [4, 4, 4]
    assert judge(both, recordings).passed
    assert both.collective_rpc("longest_query") == [[1 + DRAFT_STEPS]]


def assert_refused(both, cause, ticket, tokens, **fields):
    """Under vLLM's default policy, with no byte read."""
    failures, moved = Growth(both, "handover_failures", cause=cause), Growth(both, "handover_bytes")
    output = both.redeem(ticket, tokens, **fields).outputs[0]
    assert (output.finish_reason, list(output.token_ids)) == ("error", [])
    assert (failures(), moved()) == (1, 0)


def test_a_ticket_is_good_for_one_prompt_one_salt_and_one_use(both):
    assert_refused(both, "lease", ticket_for(both, PROMPT), OTHER_PROMPT)
    assert_refused(both, "lease", ticket_for(both, PROMPT, cache_salt="a"), PROMPT, cache_salt="b")
    ticket = ticket_for(both, PROMPT, cache_salt="a")
    assert_refused(both, "lease", ticket | {"remote_lease": "0" * 32}, PROMPT, cache_salt="a")
    assert_refused(both, "parameters", ticket | {"remote_port": [1]}, PROMPT, cache_salt="a")
    assert judge(both, [record(both.redeem(ticket, PROMPT, cache_salt="a"))]).passed
    both.forget()
    assert_refused(both, "lease", ticket, PROMPT, cache_salt="a")


@pytest.mark.parametrize(
    "params", ["text", [1], {"a": json.loads("[" * 100 + "]" * 100)}], ids=["text", "list", "deep"]
)
def test_parameters_that_would_end_the_scheduler_never_reach_it(both, params):
    with pytest.raises(VLLMValidationError, match="kv_transfer_params"):
        both.redeem(params, PROMPT)


def test_a_prefill_without_the_draft_is_refused(both, checkpoint):
    with engine(checkpoint(mtp=True), **as_prefill()) as prefill:
        odd = Pair(prefill, both.decode)
        assert_refused(odd, "mismatch", ticket_for(odd, PROMPT), PROMPT)
        odd.forget()
