"""The entry points that vLLM calls, several times and in every process."""

import os
from functools import cache

from vllm_ascend_sfa.discovery import (
    DEVICE_VARIABLE,
    PLUGIN_NAME,
    choose_device,
    other_platform_plugins,
)
from vllm_ascend_sfa.errors import ConfigurationError, omit_tracebacks_of_refusals
from vllm_ascend_sfa.log import drop_irrelevant_messages, logger

_PLATFORM_MODULE = "vllm_ascend_sfa.platform"
_PLATFORM = f"{_PLATFORM_MODULE}.AscendSFAPlatform"


@cache
def register_platform() -> str | None:
    try:
        device, reason = choose_device()
    except ConfigurationError:
        # vLLM would log this and carry on without a platform. Importing ours raises it again.
        omit_tracebacks_of_refusals()
        return _PLATFORM
    if device is None:
        logger.info("vllm-ascend-sfa stays off: %s. %s overrides this.", reason, DEVICE_VARIABLE)
        return None
    if "ascend" in other_platform_plugins():
        logger.warning(
            "vllm-ascend is installed too, and vLLM runs only one platform plugin. Set "
            "VLLM_PLUGINS=%s for vllm-ascend-sfa, which also keeps vllm-ascend's patches out. For "
            "vllm-ascend, set it to that package's plugin names, which start with ascend.",
            PLUGIN_NAME,
        )
    omit_tracebacks_of_refusals()
    drop_irrelevant_messages()
    logger.info("vllm-ascend-sfa runs on the %s: %s.", device.upper(), reason)
    return _PLATFORM


def register_cache_dtypes() -> None:
    """Make `--kv-cache-dtype int8` valid, but only where this plugin is the platform."""
    from vllm.platforms import current_platform

    if type(current_platform).__module__ == _PLATFORM_MODULE:
        current_platform.pre_register_and_update()
    elif os.environ.get(DEVICE_VARIABLE):
        raise ConfigurationError(
            DEVICE_VARIABLE,
            "vLLM chose its own platform without asking plugins",
            "Unset VLLM_TARGET_DEVICE",
        )
