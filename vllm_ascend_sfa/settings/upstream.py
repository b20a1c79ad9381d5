"""What becomes of vllm-ascend's keys and habits: a refusal, or a place in the start-up table."""

from typing import Any

from vllm import envs
from vllm.config import VllmConfig

from vllm_ascend_sfa.settings.additional import KEYS, as_boolean, given_keys, refusal
from vllm_ascend_sfa.settings.classes import unsupported
from vllm_ascend_sfa.settings.record import option_record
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

_FLASHCOMM_VARIABLE = "VLLM_ASCEND_ENABLE_FLASHCOMM1"
_NO_DSA_CP = "FlashComm1 does not turn on DSA-CP: set enable_dsa_cp in --additional-config."
_BATCH_INVARIANCE = (
    "VLLM_BATCH_INVARIANT=1 selects no other operators. Requests never read each other's data and "
    "a seed fixes a request's random numbers, but rounding depends on the batch, so logprobs can "
    "differ in their last bits and a near-tie can change a token."
)


def refuse_keys(config: VllmConfig) -> None:
    known = (*KEYS, *TRANSLATED, *MISSING_FEATURES, *IGNORED, *sorted(SECTIONS))
    for key, value in given_keys(config).items():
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


def ignore_keys(config: VllmConfig) -> None:
    record, given = option_record(config.model_config), given_keys(config)
    if given.get("rot_path") and not _carries_rotation(config):
        raise refusal(
            "rot_path",
            "only a checkpoint's own rot.weight is read, and this one does not set is_rot_used",
            "Use a checkpoint that was exported with rot.weight, or leave the key out",
        )
    for key, value in given.items():
        if key not in (*KEYS, *TRANSLATED):
            record.ignored.append(key)
            if _is_on(value) and (note := _note_on(key)):
                record.notice(note)
    if config.parallel_config.prefill_context_parallel_size > 1:
        record.notice(MORE_WEIGHTS)  # vllm-ascend shards them without being asked
    flashcomm = given.get("enable_flashcomm1"), vllm_ascend_variables().get(_FLASHCOMM_VARIABLE)
    if any(map(_is_on, flashcomm)) and not given.keys() & {"enable_dsa_cp", OLD_DSA_CP}:
        record.notice(_NO_DSA_CP)
    if envs.VLLM_BATCH_INVARIANT:
        record.notice(_BATCH_INVARIANCE)


def _note_on(key: str) -> str | None:
    """None unless the key is ignored."""
    return IGNORED.get(key, IGNORED.get(f"{key.partition('.')[0]}.*"))


def _is_on(value: Any) -> bool:
    return bool(value) and as_boolean(value) is not False


def _carries_rotation(config: VllmConfig) -> bool:
    checkpoint = getattr(config.quant_config, "checkpoint", None)
    return checkpoint is not None and checkpoint.has_rotation
