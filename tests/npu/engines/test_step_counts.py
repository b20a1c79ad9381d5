"""What a step asks of the device. The counts are exact, so any change is one to explain.

`python benchmarks/launches.py --plugin ours --write` puts new ones on record.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
CASES = "plain", "dcp_mtp"


def of_ours(rows):
    chosen = (row for row in rows if row["plugin"] == "ours" and row["case"] in CASES)
    return {(row["case"], row["sampling"]): row for row in chosen}


@pytest.fixture(scope="module")
def traced():
    command = [sys.executable, BENCHMARKS / "launches.py", "--json", "--plugin=ours"]
    command += [f"--case={case}" for case in CASES]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return of_ours(json.loads(output.splitlines()[-1])["rows"])


@pytest.mark.parametrize("sampling", ["greedy", "top_p"])
@pytest.mark.parametrize("case", CASES)
def test_a_step_has_the_counts_on_record(traced, case, sampling):
    recorded = of_ours(json.loads((BENCHMARKS / "launch_counts.json").read_text()))
    assert traced[case, sampling] == recorded[case, sampling]


def test_the_host_waits_for_nothing_but_sampled_tokens(traced):
    assert {row["waits"] for row in traced.values()} == {0}
    assert {traced[case, "greedy"]["mixed_waits"] for case in CASES} == {0}


@pytest.mark.parametrize(("case", "most"), [("plain", 176), ("dcp_mtp", 354)])
def test_a_mixed_step_stays_within_its_budget_of_launches(traced, case, most):
    assert traced[case, "greedy"]["mixed_eager"] <= most
