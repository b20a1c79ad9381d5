import pytest

from tests.vendor import vendor_operators


@pytest.fixture
def torch_npu():
    with vendor_operators() as module:
        yield module
