"""The check on a user's checkpoint: one engine's logprobs are recorded, and another's compared."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.models import families
from vllm_ascend_sfa.tools.check.engine_flags import make_room, parse_engine_flags
from vllm_ascend_sfa.tools.check.engine_run import EngineRun, run_prompts
from vllm_ascend_sfa.tools.check.record_file import (
    Record,
    check_writable,
    read_record,
    write_record,
)
from vllm_ascend_sfa.tools.comparison.measures import (
    FP32_TOLERANCE,
    Errors,
    largest_gap,
    median_ranges,
    pool,
    sanity,
    worst_stretch,
)
from vllm_ascend_sfa.tools.comparison.recording import NEW_TOKENS, Recording, prompt_lengths
from vllm_ascend_sfa.tools.comparison.report import Measure, Outcome, Report
from vllm_ascend_sfa.tools.engine_process import run_in_child
from vllm_ascend_sfa.tools.tiny_model.lookup import make_questions

# Between the medians of a correct engine and of planted faults, on the tiny model in bf16 with
# both int8 caches. No reference says how far rounding moves a large model.
ROUNDED_TOLERANCE = 0.15
_STRETCH_ALLOWANCE = 3
# So that a record from one rank also takes four DCP ranks past their first blocks.
_LEAST_DCP_SIZE = 4
# Quantised copies of a model agree in these, and can be compared.
_IDENTITY = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "index_topk")

_Identity = dict[str, str | int]


def record_checkpoint(model: Path, path: Path, flags: Sequence[str], verbose: bool) -> Outcome:
    check_writable(path)
    identity, run = run_in_child(partial(_run_engine, model, list(flags), None), verbose)
    report = Report(sanity(run.recordings), sum(len(each.logprobs) for each in run.recordings))
    passed = report.passed and run.graphs_passed
    if passed:
        settings = dict(run.settings())
        write_record(path, Record(identity, settings, run.precision.rounds, run.recordings))
    rows = [("model", str(model)), *run.rows(), *report.rows()]
    return Outcome([*rows, ("record", str(path) if passed else "not written")], passed)


def compare_checkpoint(
    model: Path, path: Path, flags: Sequence[str], verbose: bool, tolerance: float | None
) -> Outcome:
    record = read_record(path)
    identity, run = run_in_child(partial(_run_engine, model, list(flags), record), verbose)
    if tolerance is None:
        tolerance = ROUNDED_TOLERANCE if record.rounds or run.precision.rounds else FP32_TOLERANCE
    report = compare_recordings(
        record.recordings, run.recordings, int(identity["index_topk"]), tolerance
    )
    pairs = zip(record.recordings, run.recordings, strict=True)
    equal = sum(recorded.answer == own.answer for recorded, own in pairs)
    rows = [
        ("model", str(model)),
        *run.rows(),
        ("recorded with", "; ".join(" ".join(each) for each in record.settings.items())),
        ("equal answers", f"{equal} of {len(run.recordings)}"),
        *report.rows(),
    ]
    return Outcome(rows, report.passed and run.graphs_passed)


def compare_recordings(
    recorded: Sequence[Recording], own: Sequence[Recording], index_topk: int, tolerance: float
) -> Report:
    """Medians only, since neither engine can be made to follow the other through a near-tie."""
    errors = [_errors(*pair) for pair in zip(recorded, own, strict=True)]
    groups = {name: pool(errors, each) for name, each in median_ranges(index_topk).items()}
    # Decoding has code of its own, and too few positions to move the other medians. Short requests
    # are left out: a fault in selection spares them, while it ends the others' comparison early.
    groups["median while decoding"] = [
        error
        for request, each in zip(own, errors, strict=True)
        for position, error in each.items()
        if position >= max(request.prompt_length, index_topk)
    ]
    medians = [Measure(name, median(group), tolerance) for name, group in groups.items() if group]
    stretch = worst_stretch(errors, _STRETCH_ALLOWANCE * tolerance)
    return Report((*medians, stretch, *sanity(own)), len(pool(errors)))


def _errors(recorded: Recording, own: Recording) -> Errors:
    """Over the candidates that both have, for as long as both have read the same tokens."""
    errors = {}
    for position, token in enumerate(recorded.tokens[:-1]):
        if own.tokens[position] != token:
            break
        theirs, ours = recorded.logprobs[position], own.logprobs[position]
        errors[position] = largest_gap([ours[each] - theirs[each] for each in ours.keys() & theirs])
    return errors


def _run_engine(
    model: Path, flags: list[str], record: Record | None
) -> tuple[_Identity, EngineRun]:
    from vllm.tokenizers import get_tokenizer

    from vllm_ascend_sfa.cache.spec import DEFAULT_BLOCK_SIZE

    identity, args = identify(model, record), parse_engine_flags(model, flags)
    if record is None:
        lengths = prompt_lengths(
            int(identity["index_topk"]),
            args.block_size or DEFAULT_BLOCK_SIZE,
            max(args.decode_context_parallel_size, _LEAST_DCP_SIZE),
        )
        # A list of links, since a trained model makes nothing of random tokens.
        (question,) = make_questions(1, links=max(lengths))
        tokenizer = get_tokenizer(args.tokenizer or str(model))
        text = tokenizer.encode(question.prompt, add_special_tokens=False)
        prompts, new_tokens = [text[-length:] for length in lengths], NEW_TOKENS
    else:
        prompts = [each.prompt for each in record.recordings]
        new_tokens = max(len(each.answer) for each in record.recordings)
    make_room(args, max(map(len, prompts)) + new_tokens)
    return identity, run_prompts(args, prompts, new_tokens)


def identify(model: Path, record: Record | None) -> _Identity:
    """What a record keeps of config.json. Refuses a model that is not that of `record`."""
    from vllm_ascend_sfa.settings.json_files import read_object

    config = read_object(model / "config.json")
    if not isinstance(config.get("index_topk"), int) or "vocab_size" not in config:
        raise ConfigurationError(
            "--model",
            "its config.json lacks index_topk or vocab_size",
            f"Give a {' or '.join(each.name for each in families().values())} checkpoint",
        )
    for key, recorded in record.model.items() if record else ():
        if config.get(key) != recorded:
            raise ConfigurationError(
                "--against",
                f"the record is of a model with {key} {recorded}, not {config.get(key)}",
                "Give the checkpoint that was recorded",
            )
    return {key: config[key] for key in _IDENTITY if key in config}
