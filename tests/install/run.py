"""Install as users do, then check and serve: `python -m tests.install.run`.

It installs the last commit, from a wheel, from the sdist and from a `git+file://` URL, into a new
environment outside the checkout. The three share one set of dependencies, which pip's index or
uv's cache supplies. A second environment has torch 2.13, and runs the demo on the dry NPU.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.servers import ROOT, launch, tokens_of
from vllm_ascend_sfa.tools.processes import LOCAL_ENVIRONMENT, exit_on_termination

PACKAGE = "vllm-ascend-sfa"
UV = Path(sys.executable).with_name("uv")
LAYOUT = ["--tensor-parallel-size", "2", "--decode-context-parallel-size", "2"]
OLDER_TORCH = "2.13.0"
# What vLLM's wheel asks for that is built for CUDA or for another torch. No NPU uses any of it.
NOT_FOR_OLDER_TORCH = (
    *("torchvision", "torchaudio", "torchcodec", "triton", "tilelang", "PyNvVideoCodec"),
    *("flashinfer-python", "nvidia-cudnn-frontend", "nvidia-cutlass-dsl", "quack-kernels"),
    *("tokenspeed-mla", "humming-kernels", "fastsafetensors", "instanttensor"),
)


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout.strip()


def use_pips_index():
    """uv does not read pip's settings."""
    command = [sys.executable, "-m", "pip", "config", "get", "global.index-url"]
    configured = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    if index := os.environ.get("PIP_INDEX_URL") or configured:
        os.environ.setdefault("UV_DEFAULT_INDEX", index)


def build(clone):
    """The sdist, and the wheel that is built from it."""
    run(UV, "build", "--python", sys.executable, "--out-dir", "dist", clone)
    (sdist,), (wheel,) = (Path("dist").resolve().glob(kind) for kind in ("*.tar.gz", "*.whl"))
    with tarfile.open(sdist) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    needed = run("git", "-C", clone, "ls-files", "csrc_ascendc", "CMakeLists.txt").splitlines()
    assert needed and held.issuperset(needed), f"the sdist lacks {set(needed) - held}"
    return sdist, wheel


def install(tools, source, constraints):
    into = ["--python", tools / "python"]
    run(UV, "pip", "uninstall", *into, PACKAGE)
    run(UV, "pip", "install", *into, "--constraint", constraints, source)
    origin = run(tools / "python", "-c", "import vllm_ascend_sfa as it; print(it.__file__)")
    assert Path(origin).is_relative_to(tools.parent), origin


def check(tools):
    report = run(tools / PACKAGE, "check", *LAYOUT)
    assert "PASSED" in report, report


def serve(tools):
    run(tools / PACKAGE, "tiny-model", "tiny")
    command = [tools / "vllm", "serve", "tiny", "--max-model-len=1024", "--max-num-seqs=2"]
    with launch(command, Path("server.log")) as server:
        server.wait_until_ready()
        assert len(tokens_of(server.complete("Count the rivers. " * 20, 8))) == 8
        assert "bytes per token" in server.log and "Traceback" not in server.log, server.log


def install_older_torch(tools, wheel, constraints):
    """vLLM's wheel pins torch 2.14, unlike the build in vllm-ascend's image."""
    run(sys.executable, "-m", "venv", tools.parent)
    # With pip, whose settings may lead to a CPU build.
    run(tools / "python", "-m", "pip", "install", f"torch=={OLDER_TORCH}")
    lists = {
        "overrides": [f"torch=={OLDER_TORCH}"],
        "excludes": NOT_FOR_OLDER_TORCH,
        "constraints": [
            *(pin for pin in constraints.read_text().splitlines() if not pin.startswith("torch")),
            f"torch-npu=={OLDER_TORCH}",
        ],
    }
    for name, lines in lists.items():
        Path(f"{name}.txt").write_text("\n".join(lines))
    options = [f"--{name}={name}.txt" for name in lists]
    run(UV, "pip", "install", "--python", tools / "python", *options, f"{wheel}[npu]")


def demo(tools, clone):
    on_dry_npu = partial(
        run, "tests/dry_npu/run", cwd=clone, env=os.environ | {"PYTHON": str(tools / "python")}
    )
    loaded = "import torch, torch_npu; print(torch.__version__, torch_npu.__version__)"
    versions = on_dry_npu("python", "-c", loaded).splitlines()[-1].split()
    assert [each.partition("+")[0] for each in versions] == [OLDER_TORCH] * 2, versions
    report = on_dry_npu("--strict", "python", "examples/demo.py", "--npu")
    assert "Ascend910" in report, report


def timed(name, step, *arguments):
    start = time.monotonic()
    step(*arguments)
    print(f"{name:<8}{step.__name__:<21}ok  {time.monotonic() - start:.0f} s", flush=True)


def main(scratch):
    os.chdir(scratch)
    # The checkout must stay out of sight, and vLLM be compiled once and not by every rank.
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
    os.environ.update(LOCAL_ENVIRONMENT)
    use_pips_index()
    clone, tools = scratch / "clone", scratch / "environment" / "bin"
    run("git", "clone", "--quiet", ROOT, clone)
    sdist, wheel = build(clone)
    run(UV, "venv", "--python", sys.executable, tools.parent)
    sources = {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}
    for name, source in sources.items():
        timed(name, install, tools, source, clone / "constraints.txt")
        timed(name, check, tools)
        timed(name, serve, tools)
    older = scratch / "older" / "bin"
    timed(OLDER_TORCH, install_older_torch, older, wheel, clone / "constraints.txt")
    timed(OLDER_TORCH, demo, older, clone)
    print("PASSED")


if __name__ == "__main__":
    with exit_on_termination(), tempfile.TemporaryDirectory(prefix="sfa-install-") as folder:
        main(Path(folder).resolve())
