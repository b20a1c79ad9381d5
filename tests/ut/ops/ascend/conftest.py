import pytest
import torch

from tests.vendor import vendor_operators


@pytest.fixture
def torch_npu():
    with vendor_operators() as module:
        yield module


@pytest.fixture(autouse=True)
def one_thread():
    """The stand-ins run many tiny operations, for which threads only wait on each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
