import json
import subprocess
import sys

import pytest

from vllm_ascend_sfa.accuracy.engine_run import EngineRun
from vllm_ascend_sfa.accuracy.precision import FULL_PRECISION
from vllm_ascend_sfa.accuracy.report import Measure, Report
from vllm_ascend_sfa.cli import check, main

HELP_WITHOUT_HEAVY_IMPORTS = """
import sys
sys.modules.update(torch=None, vllm=None, transformers=None)
from vllm_ascend_sfa.cli import main
main(sys.argv[1:])
"""


@pytest.mark.parametrize("command", [[], ["check"], ["plan"], ["tiny-model"]])
def test_help_needs_neither_torch_nor_vllm(command):
    script = [sys.executable, "-c", HELP_WITHOUT_HEAVY_IMPORTS, *command, "--help"]
    usage = subprocess.check_output(script, text=True)
    assert usage.startswith(" ".join(["usage: vllm-ascend-sfa", *command]))


def test_tiny_model_replaces_an_earlier_one(tmp_path):
    directory = tmp_path / "new" / "model"
    assert main(["tiny-model", str(directory)]) == 0
    assert main(["tiny-model", str(directory), "--architecture", "glm_moe_dsa"]) == 0
    config = json.loads((directory / "config.json").read_text())
    assert config["architectures"] == ["GlmMoeDsaForCausalLM"]


@pytest.mark.parametrize(("target", "message"), [(".", "not empty"), ("config.json", "exists")])
def test_tiny_model_leaves_other_files_alone(tmp_path, capsys, target, message):
    (tmp_path / "config.json").write_text("precious")
    assert main(["tiny-model", str(tmp_path / target)]) == 2
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "config.json": "precious"
    }
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("error", "graphs_enabled", "replays", "passes"),
    [
        (0.0, True, [3, 3], True),
        (0.0, True, [3, 0], False),
        (0.0, False, [0, 0], True),
        (1.0, True, [3, 3], False),
    ],
)
def test_check_needs_a_match_and_replays_on_every_rank(error, graphs_enabled, replays, passes):
    rank = {"device": "cpu", "graphs_captured": 2, "main_cache": "a", "indexer_cache": "b"}
    ranks = [rank | {"graph_replays": count} for count in replays]
    run = EngineRun([], FULL_PRECISION, "TP 2", graphs_enabled, ranks)
    report = Report((Measure("largest error", error, 1e-3),), positions=1)
    table, passed = check.summarise("deepseek_v32", run, report)
    assert passed == passes
    assert table.endswith("PASSED" if passes else "FAILED")


def test_the_root_cause_is_the_first_exception_of_the_log():
    log = """\
WARNING 01-01 00:00:00 [a.py:1] Failed to import x: ModuleNotFoundError: No module named 'x'
(Worker pid=7) WARNING 01-01 00:00:00 [a.py:1] ImportError: harmless
(Worker pid=7) ERROR 01-01 00:00:01 [b.py:2] Traceback (most recent call last):
(Worker pid=7) ERROR 01-01 00:00:01 [b.py:2]     raise ValueError(message)
(Worker pid=7) ERROR 01-01 00:00:01 [b.py:2] ValueError: the block size must be 128
RuntimeError: Engine core initialization failed. See root cause above.
"""
    assert check.root_cause(log) == "ValueError: the block size must be 128"
