"""The option that keeps named operators on their portable implementation."""

from difflib import get_close_matches

from vllm.config import VllmConfig

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.ops.portable import PORTABLE

PORTABLE_OPERATORS_KEY = "portable_operators"
_OPTION = f"{PORTABLE_OPERATORS_KEY} in --additional-config"


def forced_portable(config: VllmConfig) -> frozenset[str]:
    extra = config.additional_config
    names = extra.get(PORTABLE_OPERATORS_KEY, []) if isinstance(extra, dict) else []
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ConfigurationError(
            _OPTION, f"{names!r} is not a list of names", 'Write it like ["rope", "run_experts"]'
        )
    for name in names:
        if name not in PORTABLE:
            nearest = get_close_matches(name, PORTABLE, n=1)
            remedy = f"Use {nearest[0]!r}, or another" if nearest else "Use any"
            raise ConfigurationError(
                _OPTION, f"there is no operator {name!r}", f"{remedy} of {', '.join(PORTABLE)}"
            )
    return frozenset(names)
