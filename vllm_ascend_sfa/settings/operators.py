"""The option that keeps named operators on their portable implementation."""

from vllm_ascend_sfa.ops.catalogue import OPERATORS
from vllm_ascend_sfa.settings.keys import refusal
from vllm_ascend_sfa.settings.parsed import Settings
from vllm_ascend_sfa.settings.typos import meant_by


def check_operator_names(settings: Settings) -> None:
    for name in sorted(settings.portable_operators):
        if name not in OPERATORS:
            meant = meant_by(name, OPERATORS)
            remedy = f"Use {meant!r}, or another" if meant else "Use any"
            raise refusal(
                "portable_operators",
                f"there is no operator {name!r}",
                f"{remedy} of {', '.join(OPERATORS)}",
            )
