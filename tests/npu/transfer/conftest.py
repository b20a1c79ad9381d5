"""Every test here starts Mooncake, so none runs outside `tests/transfer/isolated`."""

from tests.transfer.conftest import _isolated_mooncake  # noqa: F401
