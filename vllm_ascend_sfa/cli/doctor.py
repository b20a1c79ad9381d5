"""`vllm-ascend-sfa doctor`. It must get as far as it can on a broken installation."""

import argparse
import os
import platform
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from vllm_ascend_sfa import discovery
from vllm_ascend_sfa.errors import ConfigurationError

SUMMARY = "show whether and where the plugin runs, and test its operators on an NPU"

_PLATFORM_PLUGINS = "vllm.platform_plugins"


class _InactiveError(Exception):
    """Why vLLM would not run on this plugin."""


def main(arguments: list[str]) -> int:
    argparse.ArgumentParser(
        prog="vllm-ascend-sfa doctor",
        description=SUMMARY,
        epilog="It tests the first NPU of ASCEND_RT_VISIBLE_DEVICES. "
        "Exit status: 0 ready, 1 a test failed, 2 the plugin is not active.",
    ).parse_args(arguments)

    show("python", f"{platform.python_version()} on {platform.machine()}")
    for package in ("vllm-ascend-sfa", "vllm", "torch", "torch-npu"):
        show(package, _version(package) or "not installed")
    show("rival plugins", ", ".join(_rivals()) or "none")
    try:
        device, reason = _activation()
    except (_InactiveError, ConfigurationError) as problem:
        show("plugin", f"NOT ACTIVE: {problem}")
        return 2
    show("plugin", f"active on the {device.upper()}: {reason}")

    from vllm_ascend_sfa.cli import doctor_devices

    examine = doctor_devices.examine_npu if device == "npu" else doctor_devices.describe_cpu
    ready = examine(show)
    show("result", "READY" if ready else "FAILED")
    return 0 if ready else 1


def show(label: str, text: str) -> None:
    # A vendor library may abort the process at the next step.
    print(f"{label:<27}{text}", flush=True)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _rivals() -> list[str]:
    return [
        f"{entry.name} ({entry.module})"
        for entry in metadata.entry_points(group=_PLATFORM_PLUGINS)
        if entry.name != discovery.PLUGIN_NAME
    ]


def _activation() -> tuple[str, str]:
    """The device and the reason for it, found as vLLM would find them."""
    _import_vllm()
    from vllm import envs

    name = discovery.PLUGIN_NAME
    if name not in metadata.entry_points(group=_PLATFORM_PLUGINS).names:
        raise _InactiveError("the package is not installed, so vLLM cannot find it. Install it.")
    if envs.VLLM_TARGET_DEVICE == "cpu":
        raise _InactiveError("under VLLM_TARGET_DEVICE=cpu vLLM asks no plugin. Unset it.")
    if envs.VLLM_PLUGINS is not None and name not in envs.VLLM_PLUGINS:
        raise _InactiveError(f"VLLM_PLUGINS leaves it out. Add {name}.")
    device, reason = discovery.choose_device()
    if device is None:
        raise _InactiveError(f"{reason}. {discovery.DEVICE_VARIABLE} overrides this.")
    if rivals := discovery.claiming_machine(discovery.other_platform_plugins()):
        raise _InactiveError(
            f"{rivals[0]} claims this machine too, which vLLM refuses. Set VLLM_PLUGINS={name}."
        )
    return device, reason


def _import_vllm() -> None:
    # Importing torch loads torch-npu, which aborts the process beside a CUDA build.
    if _version("torch-npu") and _torch_has_cuda():
        raise _InactiveError(
            "torch-npu needs the CPU build of torch, and this is a CUDA build. "
            "Install the CPU build, as docs/npu.md describes."
        )
    try:
        import vllm.platforms  # noqa: F401
    except Exception as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        lacks_cann = _version("torch-npu") and "ASCEND_HOME_PATH" not in os.environ
        remedy = " Source CANN's set_env.sh first." if lacks_cann else ""
        raise _InactiveError(f"vLLM does not load: {error}{cause}.{remedy}") from error


def _torch_has_cuda() -> bool:
    torch = find_spec("torch")
    return bool(
        torch and Path(str(torch.origin)).with_name("lib").joinpath("libc10_cuda.so").exists()
    )
