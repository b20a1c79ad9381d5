"""The option that keeps named operators on their portable implementation."""

from vllm.config import VllmConfig

from vllm_ascend_sfa.ops.catalogue import OPERATORS
from vllm_ascend_sfa.settings.additional import PORTABLE_OPERATORS_KEY as _KEY
from vllm_ascend_sfa.settings.additional import refusal
from vllm_ascend_sfa.settings.parsed import settings_of
from vllm_ascend_sfa.settings.typos import meant_by


def forced_portable(config: VllmConfig) -> frozenset[str]:
    names = settings_of(config).portable_operators
    for name in names:
        if name not in OPERATORS:
            meant = meant_by(name, OPERATORS)
            remedy = f"Use {meant!r}, or another" if meant else "Use any"
            raise refusal(
                _KEY, f"there is no operator {name!r}", f"{remedy} of {', '.join(OPERATORS)}"
            )
    return frozenset(names)
