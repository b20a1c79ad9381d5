"""The option that keeps named operators on their portable implementation."""

from vllm.config import VllmConfig

from vllm_ascend_sfa.ops.portable import PORTABLE
from vllm_ascend_sfa.settings.additional import PORTABLE_OPERATORS_KEY as _KEY
from vllm_ascend_sfa.settings.additional import given_keys, refusal
from vllm_ascend_sfa.settings.typos import meant_by


def forced_portable(config: VllmConfig) -> frozenset[str]:
    names = given_keys(config).get(_KEY, [])
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise refusal(
            _KEY, f"{names!r} is not a list of names", 'Write it like ["rope", "run_experts"]'
        )
    for name in names:
        if name not in PORTABLE:
            meant = meant_by(name, PORTABLE)
            remedy = f"Use {meant!r}, or another" if meant else "Use any"
            raise refusal(
                _KEY, f"there is no operator {name!r}", f"{remedy} of {', '.join(PORTABLE)}"
            )
    return frozenset(names)
