"""Judges an engine's recorded logprobs against transformers. docs/accuracy.md gives the method."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from torch import Tensor

from vllm_ascend_sfa.tools.comparison.measures import (
    FP32_TOLERANCE,
    Errors,
    largest_gap,
    median_ranges,
    pool,
    sanity,
    worst,
    worst_stretch,
)
from vllm_ascend_sfa.tools.comparison.recording import Recording
from vllm_ascend_sfa.tools.comparison.report import Measure, Report
from vllm_ascend_sfa.tools.reference.logprobs import Reference, Trace
from vllm_ascend_sfa.tools.reference.precision import FULL_PRECISION, Precision
from vllm_ascend_sfa.tools.reference.ties import Choice

# An engine rounds in other places than transformers, and in a few more. Twice the error allows for
# four times as many independent roundings.
ROUNDING_ALLOWANCE = 2.0
# The median of fewer positions varies too much between correct runs; stretches still cover them.
_MIN_POSITIONS_FOR_MEDIAN = 64

# Each try is a forward pass. A real flip is the near-tie at the mismatch itself, or has one of the
# smallest margins.
_TRIES_PER_MISMATCH = 6


def compare(
    model_directory: str | Path,
    recordings: Sequence[Recording],
    precision: Precision = FULL_PRECISION,
) -> Report:
    """Compare what an engine of this `precision` recorded with transformers in fp32."""
    if not recordings or not all(recording.logprobs for recording in recordings):
        raise ValueError("there is nothing to compare: every request needs logprobs")
    reference = Reference(model_directory, precision.without_rounding())
    if not precision.rounds:
        return _compare_exactly(reference, recordings)
    return compare_with_rounding(reference, Reference(model_directory, precision), recordings)


def _compare_exactly(reference: Reference, recordings: Sequence[Recording]) -> Report:
    errors, near_ties, flipped = [], 0, 0
    for recording in recordings:
        trace, flips = _follow_ties(reference, recording)
        errors.append(_errors(recording.logprobs, trace.logprobs))
        near_ties += len(trace.near_ties)
        flipped += len(flips & trace.near_ties.keys())
    measure = worst("largest error", errors, FP32_TOLERANCE)
    return Report((measure, *sanity(recordings)), len(pool(errors)), near_ties, flipped)


def _follow_ties(reference: Reference, recording: Recording) -> tuple[Trace, set[Choice]]:
    """Decide the reference's near-ties as the engine did, as far as that removes mismatches.

    A flipped choice also moves every later token that attends to it. Leaving those out would
    excuse the rest of the request, so the reference follows the engine and nothing is left out.
    """
    tokens = recording.tokens[:-1]
    flips: set[Choice] = set()
    trace = reference.run(tokens)
    while True:
        errors = _errors(recording.logprobs, trace.logprobs)
        first = min((p for p, error in errors.items() if error > FP32_TOLERANCE), default=None)
        if first is None:
            return trace, flips
        # An earlier position that was compared and agreed cannot hold the flip.
        suspects = [
            choice
            for choice in trace.near_ties.keys() - flips
            if choice.position == first
            or (choice.position < first and choice.position not in errors)
        ]
        suspects.sort(key=lambda choice: (choice.position != first, trace.near_ties[choice]))
        for suspect in suspects[:_TRIES_PER_MISMATCH]:
            attempt = reference.run(tokens, flips | {suspect})
            if _errors(recording.logprobs, attempt.logprobs)[first] < 0.9 * errors[first]:
                trace = attempt
                flips.add(suspect)
                break
        else:
            return trace, flips


def compare_with_rounding(
    reference: Reference, rounding: Reference, recordings: Sequence[Recording]
) -> Report:
    """Bound the engine's errors by those that transformers makes under the same rounding.

    Rounding swaps keys at the top-k boundary of most long rows, and now and then an expert, so a
    single position says little. Medians do not feel the occasional large swap.
    """
    errors, expected = [], []
    for recording in recordings:
        exact = reference.run(recording.tokens[:-1]).logprobs
        rounded = rounding.run(recording.tokens[:-1]).logprobs
        candidates = {
            position: {token: float(rounded[position, token]) for token in row}
            for position, row in recording.logprobs.items()
        }
        errors.append(_errors(recording.logprobs, exact))
        expected.append(_errors(candidates, exact))

    measures = []
    for name, positions in median_ranges(reference.index_topk).items():
        if len(pooled := pool(errors, positions)) >= _MIN_POSITIONS_FOR_MEDIAN:
            measures.append(
                Measure(name, median(pooled), _allow(median(pool(expected, positions))))
            )

    # A swap also disturbs the tokens that follow it, so a stretch is held to the errors' tail.
    ranked = sorted(pool(expected))
    tail = ranked[len(ranked) * 95 // 100]
    measures.append(worst_stretch(errors, _allow(tail)))
    return Report((*measures, *sanity(recordings)), len(pool(errors)))


def _errors(logprobs: Mapping[int, Mapping[int, float]], expected: Tensor) -> Errors:
    errors = {}
    for position in sorted(logprobs):
        row, wanted = logprobs[position], expected[position].tolist()
        errors[position] = largest_gap([value - wanted[token] for token, value in row.items()])
    return errors


def _allow(expected_error: float) -> float:
    return max(ROUNDING_ALLOWANCE * expected_error, FP32_TOLERANCE)
