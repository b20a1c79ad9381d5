"""The `vllm-ascend-sfa` command.

A command is a module with `SUMMARY` and `main(arguments) -> exit status`. It imports torch and vLLM
only inside functions, so that `--help` answers at once.
"""

import argparse
import sys
from collections.abc import Sequence

from vllm_ascend_sfa.cli import check, doctor, plan, tiny_model

_COMMANDS = {
    "check": check,
    "doctor": doctor,
    "plan": plan,
    "tiny-model": tiny_model,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="vllm-ascend-sfa", description="Tools of the vllm-ascend-sfa plugin."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        commands.add_parser(name, help=module.SUMMARY)
    command = _COMMANDS[parser.parse_args(arguments[:1]).command]
    try:
        return command.main(arguments[1:])
    except KeyboardInterrupt:
        return 130
