"""What becomes of vllm-ascend's keys and habits: a refusal, or a place in the start-up table."""

from collections.abc import Iterator

from pydantic import TypeAdapter, ValidationError
from vllm import envs
from vllm.config import VllmConfig

from vllm_ascend_sfa.settings.classes import unsupported
from vllm_ascend_sfa.settings.hints import HINTS
from vllm_ascend_sfa.settings.keys import KEYS, Keys, refusal
from vllm_ascend_sfa.settings.typos import meant_by
from vllm_ascend_sfa.settings.upstream_keys import (
    IGNORED,
    MISSING_FEATURES,
    MORE_WEIGHTS,
    OLD_DSA_CP,
    SECTIONS,
    TRANSLATED,
)
from vllm_ascend_sfa.settings.variables import vllm_ascend_variables

_READ = (*KEYS, *HINTS, *TRANSLATED)
_BOOLEAN = TypeAdapter(bool)
_FLASHCOMM_VARIABLE = "VLLM_ASCEND_ENABLE_FLASHCOMM1"
_NO_DSA_CP = "FlashComm1 does not turn on DSA-CP: set enable_dsa_cp in --additional-config."
_BATCH_INVARIANCE = (
    "VLLM_BATCH_INVARIANT=1 selects no other operators. Requests never read each other's data and "
    "a seed fixes a request's random numbers, but rounding depends on the batch, so logprobs can "
    "differ in their last bits and a near-tie can change a token."
)


def refuse_keys(given: Keys, config: VllmConfig) -> None:
    known = (*_READ, *MISSING_FEATURES, *IGNORED, *sorted(SECTIONS))
    for key, value in given.items():
        if key in MISSING_FEATURES and _is_on(value):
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
        if _is_on(given[key]) and (note := _note_on(key)):
            yield note
    if config.parallel_config.prefill_context_parallel_size > 1:
        yield MORE_WEIGHTS  # vllm-ascend shards them without being asked
    flashcomm = given.get("enable_flashcomm1"), vllm_ascend_variables().get(_FLASHCOMM_VARIABLE)
    if any(map(_is_on, flashcomm)) and not given.keys() & {"enable_dsa_cp", OLD_DSA_CP}:
        yield _NO_DSA_CP
    if envs.VLLM_BATCH_INVARIANT:
        yield _BATCH_INVARIANCE


def _note_on(key: str) -> str | None:
    """None unless the key is ignored."""
    return IGNORED.get(key, IGNORED.get(f"{key.partition('.')[0]}.*"))


def _is_on(value: object) -> bool:
    """Read as vllm-ascend reads it, whose own scripts also write "False"."""
    try:
        return _BOOLEAN.validate_python(value)
    except ValidationError:
        return bool(value)


def _carries_rotation(config: VllmConfig) -> bool:
    checkpoint = getattr(config.quant_config, "checkpoint", None)
    return checkpoint is not None and checkpoint.has_rotation
