import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def started_device():
    """The dry NPU registers our kernels when a device is first used."""
    torch.npu.set_device(0)
