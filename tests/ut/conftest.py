import gc
import sys

import pytest

from tests import frugal


@pytest.fixture(scope="session", autouse=True)
def models_inspected_in_this_process():
    if "vllm" in sys.modules:
        frugal.inspect_models_in_this_process()


@pytest.fixture(scope="module", autouse=True)
def imports_left_out_of_garbage_collection():
    """One pass over vLLM's objects takes a second, and its loader asks for several."""
    gc.freeze()
