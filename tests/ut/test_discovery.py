"""Which device the plugin takes, on machines staged with stub packages."""

import logging
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from vllm import platforms
from vllm.platforms import current_platform, resolve_current_platform_cls_qualname
from vllm.utils.import_utils import import_pynvml

from vllm_ascend_sfa import discovery
from vllm_ascend_sfa.discovery import choose_device
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.log import logger
from vllm_ascend_sfa.plugin import register_cache_dtypes, register_platform

VARIABLE = "VLLM_ASCEND_SFA_DEVICE"
OURS = "vllm_ascend_sfa.platform.AscendSFAPlatform"
# Collecting while vLLM is imported, and again at exit, would take a third of the time.
NO_GC = "import atexit, gc; gc.disable(); atexit.register(gc.freeze)"
CUDA = "vllm.platforms.cuda.CudaPlatform"


class Machine:
    """Starts with no accelerator, no other plugin and no variable set."""

    def __init__(self, monkeypatch, directory):
        self._patch, self._directory = monkeypatch, directory
        for name in (VARIABLE, "VLLM_PLUGINS", "VLLM_TARGET_DEVICE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setitem(sys.modules, "torch_npu", None)
        self.add_gpus(0)

    def add_gpus(self, count):
        driver = import_pynvml()
        self._patch.setattr(driver, "nvmlInit", lambda: None)
        self._patch.setattr(driver, "nvmlShutdown", lambda: None)
        self._patch.setattr(driver, "nvmlDeviceGetCount", lambda: count)

    def add_npu(self):
        self._patch.setattr(discovery, "why_no_npu", lambda: None)

    def install(self, distribution, group, name, target):
        info = self._directory / distribution / f"{distribution}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {distribution}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
        self._patch.syspath_prepend(info.parent)
        return info

    def add_plugin(self, name, answer="'other.Platform'"):
        module = f"stub_{name}_{self._directory.name}"
        info = self.install(module, "vllm.platform_plugins", name, f"{module}:register")
        (info.parent / f"{module}.py").write_text(f"def register():\n    return {answer}\n")

    def use_vllm(self, version):
        self.use_version("vllm", version)

    def use_version(self, package, version):
        info = self.install(package, "unused", "unused", "unused")
        (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")

    def use_torch(self, torch, torch_npu):
        self.use_version("torch", torch)
        self.use_version("torch_npu", torch_npu)
        (self._directory / "torch_npu/torch_npu.py").write_text("raise ImportError('no CANN')")
        self._patch.delitem(sys.modules, "torch_npu")

    def platform(self):
        register_platform.cache_clear()
        return resolve_current_platform_cls_qualname()


@pytest.fixture
def machine(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    yield Machine(monkeypatch, tmp_path)
    register_platform.cache_clear()


def test_an_unclaimed_machine_runs_on_the_cpu_and_says_so_once(machine, caplog):
    assert machine.platform() == OURS
    assert caplog.text.count("runs on the CPU: torch-npu is not installed") == 1


@pytest.mark.parametrize("cpu_build", [False, True])
def test_an_npu_is_preferred(machine, caplog, cpu_build):
    machine.add_npu()
    if cpu_build:
        machine.use_vllm("0.35.0+cpu")
    assert machine.platform() == OURS
    assert "runs on the NPU" in caplog.text


def test_a_cpu_build_without_an_npu_keeps_its_own_platform(machine):
    machine.use_vllm("0.35.0+cpu")
    assert machine.platform() == platforms.cpu_platform_plugin() != OURS


@pytest.mark.parametrize("with_npu", [False, True])
def test_a_cuda_host_is_taken_only_when_asked(machine, monkeypatch, caplog, with_npu):
    machine.add_gpus(1)
    if with_npu:
        machine.add_npu()
    assert machine.platform() == CUDA
    assert "stays off: vLLM's cuda platform is active" in caplog.text and VARIABLE in caplog.text

    monkeypatch.setenv(VARIABLE, "cpu")
    assert machine.platform() == OURS


@pytest.mark.parametrize(("value", "device"), [("cpu", "cpu"), (" NPU ", "npu"), ("", "npu")])
def test_values_of_the_variable_on_an_npu_host(machine, monkeypatch, value, device):
    machine.add_npu()
    monkeypatch.setenv(VARIABLE, value)
    assert choose_device().device == device


def test_asking_for_a_missing_npu_is_an_error_and_no_fallback(machine, monkeypatch):
    monkeypatch.setenv(VARIABLE, "npu")
    with pytest.raises(ConfigurationError, match=f"{VARIABLE}=npu: torch-npu is not installed"):
        choose_device()


@pytest.mark.parametrize(
    ("answer", "platform"), [("'other.Platform'", "other.Platform"), ("None", OURS), ("1/0", OURS)]
)
def test_only_an_active_plugin_keeps_the_machine(machine, answer, platform):
    machine.add_plugin("other", answer)
    assert machine.platform() == platform


def test_with_vllm_ascend_installed_it_explains_how_to_choose(machine, monkeypatch, caplog):
    machine.add_npu()
    machine.add_plugin("ascend")
    with pytest.raises(RuntimeError, match="Only one platform plugin"):
        machine.platform()
    assert "VLLM_PLUGINS=ascend_sfa" in caplog.text

    caplog.clear()
    for plugins, platform in [("ascend_sfa", OURS), ("ascend", "other.Platform")]:
        monkeypatch.setenv("VLLM_PLUGINS", plugins)
        assert machine.platform() == platform
    assert "VLLM_PLUGINS" not in caplog.text


def test_vllm_knows_our_variable_and_still_reports_others(monkeypatch):
    monkeypatch.setattr(os, "environ", {VARIABLE: "cpu"})
    current_platform.validate_environ(hard_fail=True)

    os.environ["VLLM_ASCEND_SFA_DEVISE"] = "cpu"
    with pytest.raises(ValueError, match="VLLM_ASCEND_SFA_DEVISE"):
        current_platform.validate_environ(hard_fail=True)
    assert os.environ[VARIABLE] == "cpu"


def test_the_variable_is_not_silently_overruled_by_vllms_own_target(machine, monkeypatch):
    monkeypatch.setenv(VARIABLE, "cpu")
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    assert machine.platform() != OURS
    monkeypatch.setattr(platforms, "_current_platform", platforms.interface.UnspecifiedPlatform())
    with pytest.raises(ConfigurationError, match="Unset VLLM_TARGET_DEVICE"):
        register_cache_dtypes()


def test_a_wrong_value_stops_vllm_with_our_error():
    command = [sys.executable, "-c", f"{NO_GC}; from vllm import EngineArgs; EngineArgs()"]
    env = os.environ | {VARIABLE: "gpu"}
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert run.returncode == 1
    assert "Traceback" not in run.stderr
    assert run.stderr.splitlines()[-1].endswith(
        f"{VARIABLE}: 'gpu' is not a device. Set it to npu or cpu, or unset it."
    )


@pytest.mark.parametrize("version", ["0.34.0", "0.35.1", "0.35.0rc1", "0.35.1.dev3+g12ab", "1.0"])
def test_another_vllm_is_refused_only_where_the_plugin_would_run(machine, version):
    machine.use_vllm(version)
    with pytest.raises(ConfigurationError, match=r"^vLLM .*: .* Install vllm==0\.35\.0") as caught:
        choose_device()
    assert version in str(caught.value)
    machine.add_gpus(1)
    assert machine.platform() == CUDA


@pytest.mark.parametrize("version", ["0.35.0+empty", "0.35.0.post1"])
def test_other_builds_of_the_release_are_accepted(machine, version):
    machine.use_vllm(version)
    assert choose_device().device == "cpu"


def declared(package):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    listed = map(Requirement, project["dependencies"] + project["optional-dependencies"]["npu"])
    return next(each.specifier for each in listed if each.name == package)


@pytest.mark.parametrize(
    ("torch", "torch_npu"),
    [("2.14.0+cpu", "2.14.0"), ("2.13.0", "2.13.0"), ("2.13.0+cpu", "2.13.0.post1+dev20261216")],
)
def test_a_supported_pair_installs_and_is_loaded(machine, torch, torch_npu):
    assert torch in declared("torch") and torch_npu in declared("torch-npu")
    assert "0.35.0+empty" in declared("vllm")
    machine.use_torch(torch, torch_npu)
    assert choose_device().reason.startswith("torch-npu does not load (no CANN)")


@pytest.mark.parametrize(
    ("torch", "torch_npu"),
    [
        ("2.14.0", "2.13.0"),
        ("2.10.0+cpu", "2.10.0.post4"),
        ("2.15.0", "2.15.0"),
        ("2.1.0", "2.1.0"),
    ],
)
def test_another_pair_is_refused_by_name_where_an_npu_is_sought(
    machine, monkeypatch, torch, torch_npu
):
    machine.use_torch(torch, torch_npu)
    with pytest.raises(ConfigurationError, match=r"Install torch 2\.13 with .* or torch") as caught:
        choose_device()
    assert str(caught.value).startswith(f"torch {torch} with torch-npu {torch_npu}: ")
    monkeypatch.setenv(VARIABLE, "cpu")
    assert choose_device().device == "cpu"


def test_the_declared_dependency_is_the_supported_release():
    (vllm,) = (each for each in requires("vllm-ascend-sfa") if re.match(r"vllm\b[^-]", each))
    assert f">={discovery.VLLM_VERSION}" in vllm


OTHER_HARDWARE = """
from vllm.platforms.interface import Platform, PlatformEnum

class Other(Platform):
    _enum, device_name, device_type = PlatformEnum.OOT, "cpu", "cpu"
"""
LOAD_PLUGINS = """
import sys
import tomllib
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

load_general_plugins()
print(type(current_platform).__name__, sys.excepthook.__module__.startswith("vllm_ascend_sfa"))
print(*sorted(name for name in sys.modules if name.startswith("vllm_ascend_sfa.")))
"""


def test_on_other_hardware_nothing_that_could_change_vllm_is_even_imported(machine, tmp_path):
    machine.add_plugin("other", "'other.Other'")
    (tmp_path / "other.py").write_text(OTHER_HARDWARE)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([sys.path[0], str(tmp_path)])}
    hide_npu = f"{NO_GC}; import sys; sys.modules['torch_npu'] = None"
    output = subprocess.check_output([sys.executable, "-c", hide_npu + LOAD_PLUGINS], env=env)
    *_, platform, modules = output.decode().replace("vllm_ascend_sfa.", "").splitlines()
    assert (platform, modules) == ("Other False", "discovery errors log plugin")
