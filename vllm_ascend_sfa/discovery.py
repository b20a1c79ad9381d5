"""Deciding whether the plugin serves this machine, and on which device.

vLLM asks while it is still resolving its platform, so nothing here may touch `current_platform`.
"""

import os
import re
from collections.abc import Callable, Mapping
from importlib.metadata import PackageNotFoundError, entry_points, version
from importlib.util import find_spec
from typing import NamedTuple

from vllm_ascend_sfa.errors import ConfigurationError

PLUGIN_NAME = "ascend_sfa"
DEVICE_VARIABLE = "VLLM_ASCEND_SFA_DEVICE"
VLLM_VERSION = "0.35.0"
# Builds of the release, such as 0.35.0+empty, have the same Python code.
_SUPPORTED_VLLM = re.compile(rf"{re.escape(VLLM_VERSION)}(\.post\d+)?(\+|$)")
TORCH_RELEASES = ("2.13", "2.14")  # each with the torch-npu of the same number


class DeviceChoice(NamedTuple):
    device: str | None  # "npu", "cpu", or None where the machine is left to another platform
    reason: str


def choose_device() -> DeviceChoice:
    choice = _device_for_machine()
    # Where the plugin stays off, vLLM's version is none of its business.
    if choice.device is not None and not _SUPPORTED_VLLM.match(installed := version("vllm")):
        raise ConfigurationError(
            f"vLLM {installed}",
            f"vllm-ascend-sfa overrides private parts of vLLM {VLLM_VERSION}, and runs on no other",
            f"Install vllm=={VLLM_VERSION}, or leave {PLUGIN_NAME} out of VLLM_PLUGINS",
        )
    return choice


def _device_for_machine() -> DeviceChoice:
    from vllm.platforms import builtin_platform_plugins

    requested = os.environ.get(DEVICE_VARIABLE, "").strip().lower()
    if requested not in ("", "npu", "cpu"):
        raise ConfigurationError(
            DEVICE_VARIABLE, f"{requested!r} is not a device", "Set it to npu or cpu, or unset it"
        )
    if requested == "npu" and (problem := why_no_npu()):
        raise ConfigurationError(
            f"{DEVICE_VARIABLE}=npu",
            problem,
            "Install CANN and the npu extra and check ASCEND_RT_VISIBLE_DEVICES, or choose cpu",
        )
    if requested:
        return DeviceChoice(requested, f"{DEVICE_VARIABLE} asks for it")

    builtin = claiming_machine(builtin_platform_plugins)
    # A CPU build of vLLM is what Ascend hosts usually run, so it does not outrank an NPU.
    if accelerators := [name for name in builtin if name != "cpu"]:
        return DeviceChoice(None, f"vLLM's {accelerators[0]} platform is active")
    problem = why_no_npu()
    if problem is None:
        return DeviceChoice("npu", "an NPU is visible")
    if others := builtin + claiming_machine(other_platform_plugins()):
        return DeviceChoice(None, f"{problem} and the {others[0]} platform is active")
    return DeviceChoice("cpu", f"{problem} and no other platform is active")


def why_no_npu() -> str | None:
    if find_spec("torch_npu") is None:
        return "torch-npu is not installed"
    check_torch_pair()
    try:
        from vllm_ascend_sfa.device.npu.device import device_count

        return None if device_count() else "no NPU is visible"
    except (ImportError, OSError, RuntimeError) as error:
        return f"torch-npu does not load ({error})"


def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def check_torch_pair() -> None:
    """Imports neither. Patches and builds, such as 2.13.0.post1+dev20261216, count as releases."""
    torch, torch_npu = installed_version("torch"), installed_version("torch-npu")
    if torch is None or torch_npu is None:
        return
    if not any(torch.startswith(f"{r}.") and torch_npu.startswith(f"{r}.") for r in TORCH_RELEASES):
        pairs = " or ".join(
            f"torch {release} with torch-npu {release}" for release in TORCH_RELEASES
        )
        raise ConfigurationError(
            f"torch {torch} with torch-npu {torch_npu}",
            "vllm-ascend-sfa does not support this pair",
            f"Install {pairs}",
        )


def other_platform_plugins() -> dict[str, Callable[[], str | None]]:
    """The other installed platform plugins that `VLLM_PLUGINS` lets vLLM load."""
    from vllm import envs

    allowed = envs.VLLM_PLUGINS
    return {
        entry.name: lambda entry=entry: entry.load()()  # type: ignore[misc]
        for entry in entry_points(group="vllm.platform_plugins")
        if entry.name != PLUGIN_NAME and (allowed is None or entry.name in allowed)
    }


def claiming_machine(probes: Mapping[str, Callable[[], str | None]]) -> list[str]:
    def claims_machine(probe: Callable[[], str | None]) -> bool:
        try:
            return probe() is not None
        except Exception:  # vLLM counts a probe that fails as absent, and reports it itself
            return False

    return [name for name, probe in probes.items() if claims_machine(probe)]
