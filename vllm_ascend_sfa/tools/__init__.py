"""The `vllm-ascend-sfa` command.

A command is a module with `SUMMARY` and `main(arguments) -> exit status`. It imports torch and vLLM
only inside functions, so that `--help` answers at once.
"""

import argparse
import sys
from collections.abc import Sequence

from vllm_ascend_sfa.tools.check import command as check_command
from vllm_ascend_sfa.tools.doctor import command as doctor_command
from vllm_ascend_sfa.tools.plan import command as plan_command
from vllm_ascend_sfa.tools.tiny_model import command as tiny_model_command

_COMMANDS = {
    "check": check_command,
    "doctor": doctor_command,
    "plan": plan_command,
    "tiny-model": tiny_model_command,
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
