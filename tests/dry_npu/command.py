"""`tests/dry_npu/run`: build the dry NPU if need be, and become a command that runs on it."""

import argparse
import os
import sys
from pathlib import Path

from tests.dry_npu import STRICT_ENVIRONMENT, installation
from tests.dry_npu.calls import CHIPS


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="tests/dry_npu/run", description="Run a command on the real torch_npu, with no card."
    )
    add = parser.add_argument
    add("--chip", choices=CHIPS, default="A3", help="default: %(default)s")
    add("--devices", type=int, default=4, help="default: %(default)s")
    add("--memory", type=int, default=2048, metavar="MIB", help="of each; default: %(default)s")
    add("--trace", type=Path, metavar="PREFIX", help="each process writes PREFIX.<its id>")
    add("--details", action="store_true", help="trace each launch's operands and Python line")
    add("--no-values", action="store_true", help="compute only small tensors, so real models fit")
    add("--extension", type=Path, action="append", default=[], help="another plugin's binary")
    add("--strict", action="store_true", help="refuse unlisted kernels and fallbacks, as in tests")
    add("--no-kernels", action="store_true", help="as if the AscendC kernels were not built")
    add("--no-lse", action="store_true", help="sparse attention refuses to give its log-sum-exp")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    options = parser.parse_args()
    if not options.command:
        parser.error("name a command, such as: vllm-ascend-sfa doctor")

    environment = installation.environment(options.extension) | {
        "DRY_NPU_CHIP": options.chip,
        "DRY_NPU_DEVICES": str(options.devices),
        "DRY_NPU_MIB": str(options.memory),
    }
    if options.trace:
        options.trace.parent.mkdir(parents=True, exist_ok=True)
        environment["DRY_NPU_TRACE"] = str(options.trace.absolute())
    if options.strict:
        environment |= STRICT_ENVIRONMENT
    for switch in ("details", "no_values", "no_kernels", "no_lse"):
        if getattr(options, switch):
            environment[f"DRY_NPU_{switch.upper()}"] = "1"
    local = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
    # The shadow's operations are small, and a rank that is forked beside OpenMP's threads hangs.
    local["OMP_NUM_THREADS"] = "1"
    try:
        os.execvpe(options.command[0], options.command, local | os.environ | environment)
    except OSError as error:
        parser.exit(127, f"{parser.prog}: {options.command[0]}: {error.strerror}\n")


if __name__ == "__main__":
    sys.exit(main())
