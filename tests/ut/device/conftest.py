import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import pytest

from tests.ut.device.npu_stand_in import machine_behind


@pytest.fixture
def npu(monkeypatch):
    torch_npu = module_from_spec(ModuleSpec("torch_npu", None))
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    with machine_behind(torch_npu, monkeypatch) as machine:
        yield machine


@pytest.fixture
def device(npu):
    """An active NpuDevice."""
    device = npu.module.NpuDevice()
    device.activate(0)
    return device
