"""Checking drafts. A faulty draft leaves the text right, so the text alone proves nothing."""

from typing import NamedTuple

import torch

from tests.e2e.engines import DRAFT_STEPS, assert_matches_transformers, config_of
from tests.e2e.references import StoredDrafts
from vllm_ascend_sfa.tools.comparison.recording import make_prompts
from vllm_ascend_sfa.tools.reference.precision import Precision

# Answers cross the top-k, a rank's share of a block, and a whole block of two ranks.
# The last joins while others decode, so the scheduler pads its one token with placeholder drafts.
CROSSING_PROMPTS = make_prompts([7, 387, 90, 122, 250, 1])


class DraftRun(NamedTuple):
    drafts: dict  # the tokens so far -> the proposal
    first_logits: dict  # likewise, for the steps that ran eagerly
    accepted: list  # how many proposals were right up to each step


def run_with_drafts(llm, prompts=None, **run_options):
    """Answer the prompts, check the text against transformers, and return what was drafted."""
    llm.collective_rpc("record_drafts")
    recordings = assert_matches_transformers(llm, prompts, **run_options)
    proposals = [each for rank in llm.collective_rpc("recorded_drafts") for each in rank]

    drafts, first_logits, accepted = {}, {}, [0] * DRAFT_STEPS
    for recording in recordings:
        text = recording.tokens
        for tokens, proposal, logits in proposals:
            # The scheduler may or may not ask for drafts that would run past the answer's end.
            if tokens != text[: len(tokens)] or len(tokens) + DRAFT_STEPS >= len(text):
                continue
            if tuple(tokens) not in drafts:
                for step in range(DRAFT_STEPS):
                    accepted[step] += (
                        tokens + proposal[: step + 1] == text[: len(tokens) + step + 1]
                    )
            assert drafts.setdefault(tuple(tokens), proposal) == proposal, "ranks disagree"
            if logits is not None:
                first_logits[tuple(tokens)] = torch.tensor(logits)
    return DraftRun(drafts, first_logits, accepted)


def assert_drafts_match_reference(llm, run, share_topk=False):
    """Exactly in fp32. Rounding tips some close choices, so otherwise most must be equal.

    Wrong slots, lengths or positions leave fewer than half equal.
    """
    precision = Precision.of_engine(llm)
    reference = StoredDrafts(config_of(llm).model_config.model, precision)
    equal = 0
    for tokens in sorted(run.drafts, reverse=True):
        equal += reference.drafts(tokens, DRAFT_STEPS, share_topk) == run.drafts[tokens]
    assert 0 < run.accepted[-1] <= run.accepted[0] < len(run.drafts), "some accepted, some not"

    draft_layer = config_of(llm).model_config.hf_config.num_hidden_layers
    draft_formats = {precision.draft_main_cache or "float", precision.indexer_cache_of(draft_layer)}
    if precision.rounds or draft_formats != {"float"}:
        assert equal >= 0.7 * len(run.drafts)
        return
    assert equal == len(run.drafts)
    assert run.first_logits
    for tokens in sorted(run.first_logits, reverse=True):
        expected = reference.first_logits(tokens)
        torch.testing.assert_close(run.first_logits[tokens], expected, atol=1e-3, rtol=0)


def draft_replays(llm):
    """Replays of the first draft step and of the later ones, on the last rank."""
    return tuple(llm.collective_rpc("sfa_report")[-1]["draft_graph_replays"].values())
