"""Whether vLLM would run on this plugin. Nothing here needs a torch that loads."""

import os
import re
from importlib import metadata

from vllm_ascend_sfa import discovery

_PLATFORM_PLUGINS = "vllm.platform_plugins"
_CUDA_PACKAGE = re.compile(r"(nvidia|cuda)[-_](?!.*\bextra\b)")


class InactiveError(Exception):
    """Why vLLM would not run on this plugin."""


def rival_plugins() -> list[str]:
    return [
        f"{entry.name} ({entry.module})"
        for entry in metadata.entry_points(group=_PLATFORM_PLUGINS)
        if entry.name != discovery.PLUGIN_NAME
    ]


def activation() -> tuple[str, str]:
    """The device and the reason for it, found as vLLM would find them."""
    _import_vllm()
    from vllm import envs

    name = discovery.PLUGIN_NAME
    if name not in metadata.entry_points(group=_PLATFORM_PLUGINS).names:
        raise InactiveError("the package is not installed, so vLLM cannot find it. Install it.")
    if envs.VLLM_TARGET_DEVICE == "cpu":
        raise InactiveError("under VLLM_TARGET_DEVICE=cpu vLLM asks no plugin. Unset it.")
    if envs.VLLM_PLUGINS is not None and name not in envs.VLLM_PLUGINS:
        raise InactiveError(f"VLLM_PLUGINS leaves it out. Add {name}.")
    device, reason = discovery.choose_device()
    if device is None:
        raise InactiveError(f"{reason}. {discovery.DEVICE_VARIABLE} overrides this.")
    if rivals := discovery.claiming_machine(discovery.other_platform_plugins()):
        raise InactiveError(
            f"{rivals[0]} claims this machine too, which vLLM refuses. Set VLLM_PLUGINS={name}."
        )
    return device, reason


def _import_vllm() -> None:
    # Importing torch loads torch-npu, which may abort the process beside the wrong one.
    if os.environ.get(discovery.DEVICE_VARIABLE, "").strip().lower() != "cpu":
        discovery.check_torch_pair()
    has_torch_npu = discovery.installed_version("torch-npu") is not None
    if has_torch_npu and _torch_is_for_cuda():
        raise InactiveError(
            "torch-npu needs the CPU build of torch, and this is a CUDA build. "
            "Install the CPU build, as docs/npu.md describes."
        )
    try:
        import vllm.platforms  # noqa: F401
    except Exception as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        lacks_cann = has_torch_npu and "ASCEND_HOME_PATH" not in os.environ
        remedy = " Source CANN's set_env.sh first." if lacks_cann else ""
        raise InactiveError(f"vLLM does not load: {error}{cause}.{remedy}") from error


def _torch_is_for_cuda() -> bool:
    """PyPI's CUDA build has no local version, and is known by what it requires."""
    version = discovery.installed_version("torch")
    if version is None or "+cpu" in version:
        return False
    return "+cu" in version or any(map(_CUDA_PACKAGE.match, metadata.requires("torch") or ()))
