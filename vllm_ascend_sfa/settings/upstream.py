"""What becomes of vllm-ascend's keys and habits: a refusal, or a place in the start-up table."""

from collections.abc import Iterator

from vllm import envs
from vllm.config import VllmConfig

from vllm_ascend_sfa.settings.balancing import BALANCING_KEYS
from vllm_ascend_sfa.settings.classes import unsupported
from vllm_ascend_sfa.settings.hints import HINTS
from vllm_ascend_sfa.settings.keys import KEYS, Keys, is_on, refusal
from vllm_ascend_sfa.settings.typos import meant_by
from vllm_ascend_sfa.settings.upstream_keys import (
    IGNORED,
    MISSING_FEATURES,
    MORE_WEIGHTS,
    SECTIONS,
    TRANSLATED,
)
from vllm_ascend_sfa.settings.vocabulary import VOCABULARY_KEYS

_READ = (*KEYS, *HINTS, *TRANSLATED, *VOCABULARY_KEYS, *BALANCING_KEYS)
_BATCH_INVARIANCE = (
    "VLLM_BATCH_INVARIANT=1 selects no other operators. Requests never read each other's data and "
    "a seed fixes a request's random numbers, but rounding depends on the batch, so logprobs can "
    "differ in their last bits and a near-tie can change a token."
)


def refuse_keys(given: Keys, config: VllmConfig) -> None:
    known = (*_READ, *MISSING_FEATURES, *IGNORED, *sorted(SECTIONS))
    for key, value in given.items():
        if key in MISSING_FEATURES and is_on(value):
            option = f"{key} in --additional-config"
            raise unsupported(option, MISSING_FEATURES[key], "Leave it out")
        if key not in known and _note_on(key) is None:
            meant = meant_by(key, known)
            raise refusal(
                repr(key),
                "neither vllm-ascend-sfa nor a release of vllm-ascend has such a key",
                f"Did you mean {meant}? Otherwise leave it out" if meant else "Leave it out",
            )
    if given.get("rot_path") and not _carries_rotation(config):
        raise refusal(
            "rot_path",
            "only a checkpoint's own rot.weight is read, and this one does not set is_rot_used",
            "Use a checkpoint that was exported with rot.weight, or leave the key out",
        )


def ignored_keys(given: Keys) -> list[str]:
    return [key for key in given if key not in _READ]


def notices_on_keys(given: Keys, config: VllmConfig) -> Iterator[str]:
    for key in ignored_keys(given):
        if is_on(given[key]) and (note := _note_on(key)):
            yield note
    if config.parallel_config.prefill_context_parallel_size > 1:
        yield MORE_WEIGHTS  # vllm-ascend shards them without being asked
    if envs.VLLM_BATCH_INVARIANT:
        yield _BATCH_INVARIANCE


def _note_on(key: str) -> str | None:
    """None unless the key is ignored."""
    return IGNORED.get(key, IGNORED.get(f"{key.partition('.')[0]}.*"))


def _carries_rotation(config: VllmConfig) -> bool:
    checkpoint = getattr(config.quant_config, "checkpoint", None)
    return checkpoint is not None and checkpoint.has_rotation
