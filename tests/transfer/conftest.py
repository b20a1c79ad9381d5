import os

import pytest

from tests.transfer.needs import what_is_missing


@pytest.fixture(scope="session", autouse=True)
def _isolated_mooncake():
    if missing := what_is_missing():
        (pytest.fail if os.getenv("REQUIRE_TRANSFER_TESTS") else pytest.skip)(missing)
