import math
from dataclasses import replace

import pytest
import torch

from tests.ut.tools.check import stand_in
from tests.ut.tools.check.stand_in import equivalent_engine, record_logprobs, record_run
from vllm_ascend_sfa.tools.comparison.compare import compare
from vllm_ascend_sfa.tools.comparison.recording import Recording, make_prompts
from vllm_ascend_sfa.tools.reference import ties
from vllm_ascend_sfa.tools.reference.logprobs import Reference
from vllm_ascend_sfa.tools.reference.precision import FULL_PRECISION, Precision

SHORT, MEDIUM, LONG = make_prompts([12, 130, 230])
COARSEST = Precision("bfloat16", main_cache="int8", indexer_cache="int8")


def failures(report):
    return {measure.name for measure in report.measures if not measure.passed}


@pytest.fixture(scope="module")
def reference(deepseek_directory):
    return Reference(deepseek_directory)


@pytest.mark.parametrize(
    "precision",
    [FULL_PRECISION, Precision("float32", "int8", "int8"), COARSEST],
    ids=["fp32", "fp32-int8", "bf16-int8"],
)
def test_a_correct_engine_passes(deepseek_directory, precision):
    recording = record_run(equivalent_engine(deepseek_directory, precision), LONG)
    report = compare(deepseek_directory, [recording], precision)
    assert report.passed, report
    assert report.positions == len(LONG) - 1
    assert report.measures[0].value > 0


@pytest.mark.parametrize(
    ("directory", "fault"),
    [
        ("deepseek_directory", stand_in.select_wrongly_in_last_layer),
        ("deepseek_directory", stand_in.omit_yarn_frequencies),
        ("glm_directory", stand_in.swap_indexer_rope_pairing),
    ],
)
def test_a_fault_shows_through_the_coarsest_rounding(request, directory, fault):
    directory = request.getfixturevalue(directory)
    engine = Reference(directory, COARSEST)
    fault(engine)
    report = compare(directory, [record_run(engine, LONG)], COARSEST)
    assert "median beyond top-k" in failures(report)


def test_a_fault_shows_in_a_context_that_fits_the_top_k(deepseek_directory):
    engine = Reference(deepseek_directory, COARSEST)
    stand_in.omit_yarn_softmax_scale(engine)
    report = compare(deepseek_directory, [record_run(engine, LONG[:70])], COARSEST)
    assert "median within top-k" in failures(report)


def test_a_fault_in_the_answer_alone_is_not_lost_in_the_median(deepseek_directory):
    engine = Reference(deepseek_directory, COARSEST)
    logprobs = engine.run(LONG[:-1]).logprobs.clone()
    stand_in.drop_every_other_key(engine)
    logprobs[-16:] = engine.run(LONG[:-1]).logprobs[-16:]
    report = compare(deepseek_directory, [record_logprobs(LONG, logprobs)], COARSEST)
    assert failures(report) == {"worst stretch"}


@pytest.mark.parametrize(("error", "passes"), [(0.9e-3, True), (1.1e-3, False)])
def test_fp32_tolerance_holds_for_every_candidate(deepseek_directory, reference, error, passes):
    recording = record_run(reference, SHORT)
    recording.logprobs[5][list(recording.logprobs[5])[-1]] -= error
    report = compare(deepseek_directory, [record_run(reference, SHORT), recording])
    assert report.passed == passes
    assert report.measures[0].place == "request 1, position 5"


@pytest.mark.parametrize("precision", [FULL_PRECISION, COARSEST], ids=["fp32", "bf16-int8"])
def test_one_nan_fails(deepseek_directory, precision):
    recording = record_run(Reference(deepseek_directory, precision), SHORT)
    recording.logprobs[5][list(recording.logprobs[5])[-1]] = math.nan
    assert "not finite" in failures(compare(deepseek_directory, [recording], precision))


def test_a_greedy_answer_must_take_the_likeliest_token(deepseek_directory, reference):
    logprobs = reference.run(SHORT).logprobs
    for token, expected in zip(
        logprobs[-1].topk(2).indices.tolist(), [set(), {"not greedy"}], strict=True
    ):
        recording = record_logprobs([*SHORT, token], logprobs)
        recording = replace(recording, prompt_length=len(SHORT), greedy=True)
        assert failures(compare(deepseek_directory, [recording])) == expected


@pytest.mark.parametrize("recordings", [[], [Recording([7, 8], 1, {})]])
def test_nothing_to_compare_is_not_a_pass(deepseek_directory, recordings):
    with pytest.raises(ValueError, match="nothing to compare"):
        compare(deepseek_directory, recordings)


class TestNearTies:
    """A wider margin than the real one makes a short sequence hold a near-tie."""

    WIDE_MARGIN = 0.01

    @pytest.fixture(scope="class")
    @classmethod
    def flipped(cls, reference):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ties, "NEAR_TIE_MARGIN", cls.WIDE_MARGIN)
            plain = reference.run(MEDIUM[:-1])
            choice = min(each for each in plain.near_ties if (each.layer, each.kind) == (0, "keys"))
            return choice, plain, reference.run(MEDIUM[:-1], {choice})

    def test_a_flip_swaps_one_key(self, flipped):
        choice, plain, other = flipped
        changed = (plain.selected[0] != other.selected[0]).any(-1).nonzero().flatten().tolist()
        assert changed == [choice.position]
        before, after = (set(each.selected[0][choice.position].tolist()) for each in (plain, other))
        assert len(before - after) == len(after - before) == 1

    def test_the_reference_follows_the_engine(self, deepseek_directory, flipped, monkeypatch):
        monkeypatch.setattr(ties, "NEAR_TIE_MARGIN", self.WIDE_MARGIN)
        report = compare(deepseek_directory, [record_logprobs(MEDIUM, flipped[2].logprobs)])
        assert report.passed, report
        assert report.flipped_ties == 1
        assert report.positions == len(MEDIUM) - 1

    def test_a_flip_excuses_no_other_error(self, deepseek_directory, flipped, monkeypatch):
        monkeypatch.setattr(ties, "NEAR_TIE_MARGIN", self.WIDE_MARGIN)
        choice, _, other = flipped
        logprobs = other.logprobs.clone()
        logprobs[choice.position] += 2e-3
        assert not compare(deepseek_directory, [record_logprobs(MEDIUM, logprobs)]).passed

    def test_a_swap_beyond_the_margin_fails(self, deepseek_directory, flipped):
        choice, plain, other = flipped
        assert plain.near_ties[choice] > ties.NEAR_TIE_MARGIN
        report = compare(deepseek_directory, [record_logprobs(MEDIUM, other.logprobs)])
        assert failures(report) == {"largest error"}
        assert report.flipped_ties == 0

    def test_a_flip_in_a_prompt_without_logprobs_is_found(
        self, deepseek_directory, reference, monkeypatch
    ):
        monkeypatch.setattr(ties, "NEAR_TIE_MARGIN", self.WIDE_MARGIN)
        tokens = MEDIUM[:40]
        plain = reference.run(tokens[:-1])
        choice = min((each for each in plain.near_ties if each.layer == 1), key=plain.near_ties.get)
        monkeypatch.setattr(ties, "NEAR_TIE_MARGIN", 1.01 * plain.near_ties[choice])
        logprobs = reference.run(tokens[:-1], {choice}).logprobs
        after = choice.position + 1
        assert not torch.allclose(logprobs[after:], plain.logprobs[after:], atol=2e-3, rtol=0)
        report = compare(deepseek_directory, [record_logprobs(tokens, logprobs, after)])
        assert report.passed, report
        assert report.flipped_ties == 1
