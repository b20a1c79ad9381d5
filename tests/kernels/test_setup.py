"""setup.py through its build backend, on a small copy of the project with a stand-in for cmake.

CMakeLists.txt through the real cmake, with a stand-in for CANN's package.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import setuptools

from tests.kernels.build import KERNEL_DIR, REPO_ROOT

FAKE_CMAKE = """#!/bin/sh
echo "$@" >> "$CMAKE_LOG"
if [ "$1" = --build ]; then echo kernels > "$2/_C.so"; else /bin/mkdir -p "$4"; fi
exit ${CMAKE_STATUS:-0}
"""

# As much of CANN's CMake package as configuring needs. The real one empties those flags too.
FAKE_ASC_PACKAGE = {
    "ASCConfig.cmake": """
        list(APPEND CMAKE_MODULE_PATH "${CMAKE_CURRENT_LIST_DIR}")
        set(CMAKE_CXX_FLAGS_RELEASE "")""",
    "CMakeDetermineASCCompiler.cmake": """
        file(WRITE "${CMAKE_PLATFORM_INFO_DIR}/CMakeASCCompiler.cmake"
          "set(CMAKE_ASC_COMPILER /bin/true)\nset(CMAKE_ASC_SOURCE_FILE_EXTENSIONS asc)")
        set(CMAKE_ASC_COMPILER /bin/true)
        set(CMAKE_ASC_COMPILER_ENV_VAR ASC)""",
    "CMakeASCInformation.cmake": """
        set(CMAKE_ASC_COMPILE_OBJECT "<CMAKE_ASC_COMPILER> <FLAGS> <SOURCE>")
        set(CMAKE_ASC_CREATE_SHARED_LIBRARY "<CMAKE_ASC_COMPILER> <OBJECTS>")""",
    "CMakeTestASCCompiler.cmake": "",
}


class Project:
    """Its builds see setuptools, and torch and torch_npu only as empty packages under `site`."""

    def __init__(self, root: Path) -> None:
        self.root, self.source, self.site = root, root / "source", root / "site"
        shutil.copytree(KERNEL_DIR, self.source / KERNEL_DIR.name)
        for name in (
            "setup.py",
            "pyproject.toml",
            "MANIFEST.in",
            "CMakeLists.txt",
            "README.md",
            "LICENSE",
        ):
            shutil.copy(REPO_ROOT / name, self.source)
        for package in (
            self.source / "vllm_ascend_sfa",
            self.site / "torch",
            self.site / "torch_npu",
        ):
            package.mkdir(parents=True)
            (package / "__init__.py").write_text(
                "raise ImportError('the build must not import this')"
            )
        installed = Path(setuptools.__file__).parents[1]
        for pattern in ("setuptools*", "_distutils_hack"):
            for path in installed.glob(pattern):
                (self.site / path.name).symlink_to(path)

        self.cmake, self.log = root / "bin/cmake", root / "cmake.log"
        self.cmake.parent.mkdir()
        self.cmake.write_text(FAKE_CMAKE)
        self.cmake.chmod(0o755)
        self.cann = {"ASCEND_HOME_PATH": str(root), "SOC_VERSION": "Ascend910B3"}

    def run(self, hook: str, **variables: str) -> subprocess.CompletedProcess[str]:
        code = f"from setuptools import build_meta; build_meta.{hook}('dist')"
        environment = {"PATH": str(self.cmake.parent), "PYTHONPATH": str(self.site)}
        return subprocess.run(
            [sys.executable, "-S", "-c", code],
            cwd=self.source,
            env={**environment, "CMAKE_LOG": str(self.log), **variables},
            capture_output=True,
            text=True,
        )

    def build(self, hook: str, **variables: str) -> Path:
        result = self.run(hook, **variables)
        assert result.returncode == 0, result.stderr
        (product,) = (self.source / "dist").iterdir()
        return product

    def failure(self, **variables: str) -> str:
        result = self.run("build_wheel", **variables)
        assert result.returncode != 0
        assert "ASCEND_SFA_BUILD_KERNELS" in result.stderr
        return result.stderr


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize("opted_out", [False, True])
def test_without_cann_or_on_request_the_wheel_is_pure_python(project, opted_out):
    for package in ("torch", "torch_npu"):
        shutil.rmtree(project.site / package)
    variables = {**project.cann, "ASCEND_SFA_BUILD_KERNELS": "0"} if opted_out else {}
    assert project.build("build_wheel", **variables).name.endswith("-py3-none-any.whl")
    assert not project.log.exists()


@pytest.mark.parametrize(
    ("soc", "architecture"),
    [("ascend910b1", "dav-2201"), ("Ascend910_9391", "dav-2201"), ("Ascend950PR_9599", "dav-3510")],
)
def test_with_cann_the_wheel_holds_the_library(project, soc, architecture):
    path = project.build("build_wheel", **{**project.cann, "SOC_VERSION": soc})

    with zipfile.ZipFile(path) as wheel:
        (library,) = [name for name in wheel.namelist() if name.endswith(".so")]
        assert library.startswith("vllm_ascend_sfa/_C.")
        assert wheel.read(library) == b"kernels\n"
    assert "none-any" not in path.name
    assert {
        f"-DCMAKE_ASC_ARCHITECTURES={architecture}",
        f"-DTORCH_PACKAGE_DIR={project.site / 'torch'}",
        f"-DTORCH_NPU_PACKAGE_DIR={project.site / 'torch_npu'}",
    } <= set(project.log.read_text().split())


def test_an_editable_install_puts_the_library_in_the_package(project):
    project.build("build_editable", **project.cann)
    assert len(list(project.source.glob("vllm_ascend_sfa/_C*.so"))) == 1


def test_the_sdist_holds_the_kernel_sources(project):
    with tarfile.open(project.build("build_sdist")) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert {
        "CMakeLists.txt",
        *(f"csrc_ascendc/{path.name}" for path in KERNEL_DIR.iterdir()),
    } <= names


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ({"SOC_VERSION": ""}, "npu-smi info -t board"),
        ({"SOC_VERSION": "Ascend910B"}, "no supported chip"),
        ({"SOC_VERSION": "Ascend310P3"}, "no supported chip"),
        ({"ASCEND_HOME_PATH": ""}, "set_env.sh"),
        (
            {"ASCEND_HOME_PATH": "", "SOC_VERSION": "", "ASCEND_SFA_BUILD_KERNELS": "1"},
            "set_env.sh",
        ),
        ({"ASCEND_SFA_BUILD_KERNELS": "yes"}, "must be 0 or 1"),
        ({"CMAKE_STATUS": "1"}, "cmake failed"),
        ({"PATH": "/nonexistent"}, "pip install cmake"),
    ],
)
def test_a_requested_build_fails_with_the_remedy(project, change, remedy):
    assert remedy in project.failure(**{**project.cann, **change})


@pytest.mark.parametrize("package", ["torch", "torch_npu"])
def test_an_isolated_build_names_the_pip_option(project, package):
    shutil.rmtree(project.site / package)
    assert "--no-build-isolation" in project.failure(**project.cann)


@pytest.mark.skipif(shutil.which("cmake") is None, reason="cmake is not installed")
def test_the_binding_is_optimised_although_cann_empties_the_release_flags(tmp_path):
    package = tmp_path / "lib64/cmake"
    package.mkdir(parents=True)
    for name, text in FAKE_ASC_PACKAGE.items():
        (package / name).write_text(text)
    definitions = [
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_ASC_ARCHITECTURES=dav-2201",
        f"-DTORCH_PACKAGE_DIR={tmp_path}",
        f"-DTORCH_NPU_PACKAGE_DIR={tmp_path}",
        "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON",
    ]
    subprocess.run(
        ["cmake", "-S", REPO_ROOT, "-B", tmp_path / "build", *definitions],
        env=os.environ | {"ASCEND_HOME_PATH": str(tmp_path)},
        check=True,
    )
    commands = json.loads((tmp_path / "build/compile_commands.json").read_text())
    (binding,) = (each["command"] for each in commands if each["file"].endswith("binding.cpp"))
    assert {"-O2", "-DNDEBUG"} <= set(binding.split()) and "-O3" not in binding
