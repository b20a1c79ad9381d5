"""The tests and the benchmarks can each be changed without the other."""

import pytest

from tests.stored import ROOT, imports_of


@pytest.mark.parametrize(("folder", "other"), [("tests", "benchmarks"), ("benchmarks", "tests")])
def test_tests_and_benchmarks_do_not_import_each_other(folder, other):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    imports = ((file, name) for file in files for name in imports_of(file))
    assert [(file, name) for file, name in imports if name.split(".")[0] == other] == []
