"""Running `vllm-ascend-sfa doctor` in this process."""

import re

from vllm_ascend_sfa.tools import main


def run_doctor(capsys, *flags):
    """The exit status, and the rows by their labels."""
    status = main(["doctor", *flags])
    return status, dict(re.findall(r"^(\S.*?) {2,}(.*)", capsys.readouterr().out, re.MULTILINE))
