"""Fetch the torch-npu wheel, whose schemas and headers the tests check our code against."""

import fcntl
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

TORCH_NPU_VERSION = "2.14.0"
CACHE_DIR = Path(__file__).resolve().parents[1] / ".cache"


def torch_npu_root() -> Path:
    """Return the directory that holds the unpacked `torch_npu/` package, fetching it once.

    Keep it off `sys.path`: torch would try to load the wheel's binaries, which need CANN.
    """
    root = CACHE_DIR / f"torch-npu-{TORCH_NPU_VERSION}"
    if root.is_dir():
        return root
    CACHE_DIR.mkdir(exist_ok=True)
    with open(CACHE_DIR / f"{root.name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.is_dir():
            with tempfile.TemporaryDirectory(dir=CACHE_DIR) as scratch:
                unpacked = Path(scratch, "unpacked")
                with zipfile.ZipFile(_download_wheel(Path(scratch))) as wheel:
                    wheel.extractall(unpacked)
                # The rename is atomic, so a directory that exists is complete.
                unpacked.rename(root)
    return root


def _download_wheel(destination: Path) -> Path:
    requirement = f"torch-npu=={TORCH_NPU_VERSION}"
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    result = subprocess.run(
        [*command, "--dest", str(destination), requirement], capture_output=True, text=True
    )
    if result.returncode != 0:
        raise RuntimeError(
            f"The tests need the {requirement} wheel, and pip could not download it from the "
            f"configured package index:\n{result.stdout}{result.stderr}"
        )
    (wheel,) = destination.glob("*.whl")
    return wheel
