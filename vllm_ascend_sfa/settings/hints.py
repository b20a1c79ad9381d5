"""Tuning keys, most of which mean the same as in vllm-ascend. A hint never stops a start."""

import os

from pydantic import ValidationError

from vllm_ascend_sfa.settings.keys import Keys
from vllm_ascend_sfa.settings.parsed import Settings

# By key: the variable that earlier releases of vllm-ascend read instead, and the values.
HINTS = {
    "enable_mlapo": ("VLLM_ASCEND_ENABLE_MLAPO", "true or false"),
    "weight_nz_mode": ("VLLM_ASCEND_ENABLE_NZ", "0, 1 or 2"),
    "multistream_overlap_shared_expert": (None, "true or false"),
    "expert_exchange": (None, "gather, dispatch or all_to_all"),
}
HINT_VARIABLES = frozenset(variable for variable, _ in HINTS.values() if variable)


def with_hints(settings: Settings, given: Keys) -> Settings:
    """A key wins over its variable."""
    for key, (variable, values) in HINTS.items():
        name, value = key, given.get(key)
        if variable is not None and variable in os.environ:
            if value is None:
                name, value = variable, os.environ[variable]
            else:
                settings = settings.noting(ignored=[variable])
        try:
            hint = getattr(Settings.model_validate({key: value}), key)
        except ValidationError:
            settings = settings.noting(ignored=[name], notices=[f"{name} takes only {values}."])
            continue
        settings = settings.model_copy(update={key: hint})
        if name != key:
            settings = settings.noting(translated=[f"{name} to {key}={str(hint).lower()}"])
    return settings
