"""Installing vllm-ascend, with the torch that its extension was built for, under .cache."""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.tracing.cases import ROOT

VERSION = "0.35.0rc1"
# vLLM and everything else come from the environment that runs the benchmark.
_REQUIREMENTS = (
    *(f"vllm-ascend=={VERSION}", "torch==2.13.0+cpu", "torch-npu==2.13.0"),
    *("scipy", "pandas", "decorator", "concurrent-log-handler", "portalocker"),
)


def install() -> Path:
    site = ROOT / ".cache" / f"vllm-ascend-{VERSION}"
    site.parent.mkdir(exist_ok=True)
    with open(f"{site}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not site.exists():
            partial = Path(f"{site}.partial")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
            pip += ["--only-binary=:all:", "--target", str(partial), *_REQUIREMENTS]
            subprocess.run(pip, check=True, stdout=sys.stderr)
            _pose_as_a3_build(partial / "vllm_ascend")
            partial.rename(site)
    return site


def extensions(site: Path) -> list[Path]:
    return sorted(site.glob("vllm_ascend/*vllm_ascend*.so"))


def _pose_as_a3_build(package: Path) -> None:
    """The wheel is built for A2. Without its own library of kernels, it asks the dry NPU's."""
    (package / "_build_info.py").write_text('__device_type__ = "A3"\n')
    shutil.rmtree(package / "_cann_ops_custom")
