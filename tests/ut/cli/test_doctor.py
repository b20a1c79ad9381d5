"""The doctor on this machine, on broken installations, and on a stand-in NPU."""

import os
import re
import subprocess
import sys

import pytest

from tests.ut.device.npu_stand_in import machine_behind
from tests.ut.ops.ascend.calls import C8_OPERATORS, SMALL
from tests.vendor import vendor_operators
from vllm_ascend_sfa.cli import main
from vllm_ascend_sfa.ops.ascend import STOCK
from vllm_ascend_sfa.ops.portable import PORTABLE
from vllm_ascend_sfa.ops.shapes import OperatorShapes
from vllm_ascend_sfa.worker.kernels import noise


@pytest.fixture
def doctor(capsys):
    def run():
        status = main(["doctor"])
        return status, dict(re.findall(r"^(\S.*?) {2,}(.*)", capsys.readouterr().out, re.MULTILINE))

    return run


def install(directory, package, version, entry_points=""):
    info = directory / f"{package}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)


def test_on_the_cpu_every_operator_is_portable(doctor, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_SFA_DEVICE", "cpu")
    status, rows = doctor()
    assert (status, rows["result"]) == (0, "READY")
    assert rows["vllm"].startswith("0.35")
    assert rows["plugin"] == "active on the CPU: VLLM_ASCEND_SFA_DEVICE asks for it"
    assert [rows[name] for name in PORTABLE] == ["portable"] * len(PORTABLE)


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("VLLM_ASCEND_SFA_DEVICE", "gpu", "'gpu' is not a device"),
        ("VLLM_PLUGINS", "other", "VLLM_PLUGINS leaves it out"),
        ("VLLM_TARGET_DEVICE", "cpu", "vLLM asks no plugin"),
    ],
)
def test_it_says_which_setting_keeps_the_plugin_off(doctor, monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    status, rows = doctor()
    assert status == 2
    assert re.fullmatch(f"NOT ACTIVE: .*{reason}.*", rows["plugin"])


@pytest.mark.parametrize(
    ("device", "plugins", "verdict"),
    [
        ("", None, "NOT ACTIVE: .* the rival platform is active"),
        ("cpu", None, "NOT ACTIVE: rival claims this machine too.* VLLM_PLUGINS=ascend_sfa"),
        ("cpu", "ascend_sfa", "active on the CPU"),
    ],
)
def test_a_rival_plugin_is_named(doctor, monkeypatch, tmp_path, device, plugins, verdict):
    # Any function that returns a string claims the machine.
    install(tmp_path, "rival", "1.0", "[vllm.platform_plugins]\nrival = os:getcwd\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("VLLM_ASCEND_SFA_DEVICE", device)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "")
    if plugins:
        monkeypatch.setenv("VLLM_PLUGINS", plugins)
    _, rows = doctor()
    assert rows["rival plugins"] == "rival (os)"
    assert re.match(verdict, rows["plugin"])


@pytest.mark.parametrize(
    ("library", "reason"),
    [("libc10_cuda.so", "needs the CPU build of torch"), ("libc10.so", "libhccl.so.*set_env.sh")],
)
def test_it_reports_a_torch_that_cannot_load_torch_npu(tmp_path, library, reason):
    install(tmp_path, "torch_npu", "2.14.0")
    (tmp_path / "torch" / "lib").mkdir(parents=True)
    (tmp_path / "torch" / "lib" / library).touch()
    (tmp_path / "torch" / "__init__.py").write_text(
        "raise RuntimeError('Failed to load the backend') from ImportError('libhccl.so')"
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    environment.pop("ASCEND_HOME_PATH", None)
    script = "from vllm_ascend_sfa.cli import main; raise SystemExit(main(['doctor']))"
    run = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert (run.returncode, run.stderr) == (2, "")
    assert re.search(f"torch-npu +2.14.0\n.*\nplugin +NOT ACTIVE: .*{reason}", run.stdout)


@pytest.fixture
def npu(monkeypatch):
    """The stand-in runtime with the vendor's operators."""
    monkeypatch.setattr(OperatorShapes, "typical", lambda: SMALL)
    with vendor_operators("A2") as torch_npu, machine_behind(torch_npu, monkeypatch) as machine:
        machine.card = torch_npu.card
        # A copy to the host waits for its stream, and these tensors are never copied.
        queue_replay = machine.api.NPUGraph.replay
        machine.api.NPUGraph.replay = lambda graph: (queue_replay(graph), machine.run_streams())
        yield machine


def test_a_healthy_npu_passes_with_timings(npu, doctor):
    npu.soc, npu.card.chip = "Ascend950PR_9599", "950"
    status, rows = doctor()
    assert rows["plugin"] == "active on the NPU: an NPU is visible"
    assert (rows["CANN"], rows["devices"]) == ("9.1.0", "8 x Ascend950PR_9599")
    assert rows["tested on"] == "NPU 0, 950, 64.0 GiB"
    assert re.fullmatch(r"passed +replay [\d.]+ ms, eager [\d.]+ ms", rows["graph"])
    for name in (*PORTABLE, *(f"{name}, fp8" for name in C8_OPERATORS)):
        assert re.match(r"ascend +passed +ascend [\d.]+ ms, portable [\d.]+ ms", rows[name]), name
    assert rows["sampling"] == "passed"
    assert npu.log.count("replay") > len(PORTABLE)
    assert (status, rows["result"], rows.get("remedy")) == (0, "READY", None)


def test_failing_operators_are_named_in_the_remedy(npu, doctor, monkeypatch):
    def crash(*arguments):
        raise RuntimeError("aclnnGroupedMatmul failed")

    monkeypatch.setitem(STOCK, "rms_norm", lambda x, weight, epsilon: x)
    monkeypatch.setitem(STOCK, "run_experts", crash)
    # Start-up finds this one by itself.
    npu.card.flat_view_lse = False
    status, rows = doctor()
    assert re.match("ascend +FAILED", rows["rms_norm"])
    assert re.match("ascend +FAILED.*aclnnGroupedMatmul failed", rows["run_experts"])
    assert re.match("portable +FAILED", rows["partial_attention"])
    option = '{"portable_operators":["rms_norm","run_experts"]}'
    assert rows["remedy"] == f"serve with --additional-config '{option}'"
    assert (status, rows["result"]) == (1, "FAILED")


def test_a_crash_of_a_portable_operator_fails_and_is_no_remedy(npu, doctor, monkeypatch):
    monkeypatch.setitem(PORTABLE, "partial_attention", lambda *arguments: 1 / 0)
    status, rows = doctor()
    assert re.match("portable +FAILED.*the portable operator", rows["partial_attention"])
    assert (status, rows.get("remedy")) == (1, None)


def test_random_numbers_that_differ_from_the_hosts_fail(npu, doctor, monkeypatch):
    draws = iter([0.25, 0.75])
    monkeypatch.setattr(noise, "acceptance_noise", lambda seeds, _: seeds * 0 + next(draws))
    status, rows = doctor()
    assert (status, rows["sampling"][:6]) == (1, "FAILED")


def test_a_graph_that_replays_nothing_fails_and_the_operators_still_run(npu, doctor):
    npu.api.NPUGraph.replay = lambda graph: None
    status, rows = doctor()
    assert rows["graph"] == "FAILED: a replay differs from the eager run"
    assert (status, rows["remedy"]) == (1, "serve with --enforce-eager")
    assert all("passed" in rows[name] for name in PORTABLE)


def test_an_unsupported_soc_fails_before_any_test(npu, doctor):
    npu.soc = "Ascend310P3"
    status, rows = doctor()
    assert rows["tested on"].startswith("FAILED: SoC 'Ascend310P3'")
    assert (status, "graph" in rows) == (1, False)
