"""Whether Mooncake is installed, found out without loading it."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec

from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.errors import ConfigurationError

_VERBS = "libibverbs.so.1"
_is_assumed = ContextVar("mooncake_is_assumed", default=False)


@contextmanager
def assuming_mooncake() -> Iterator[None]:
    """For a configuration that is only planned here, and will run on another host."""
    token = _is_assumed.set(True)
    try:
        yield
    finally:
        _is_assumed.reset(token)


def is_only_planned() -> bool:
    return _is_assumed.get()


def require_mooncake(option: str) -> None:
    if is_only_planned():
        return
    is_on_cards = current_device().mooncake_protocol == "ascend"
    if find_spec("mooncake") is None:
        extra = "mooncake-npu" if is_on_cards else "mooncake"
        remedy = f"Install this package's extra, with pip install '.[{extra}]' in its folder"
        raise ConfigurationError(option, "it needs Mooncake, which is not installed", remedy)
    if not is_on_cards:
        try:
            ctypes.CDLL(_VERBS)
        except OSError:
            cause = f"Mooncake needs {_VERBS}, which is not installed"
            remedy = "Install the system package libibverbs1"
            raise ConfigurationError(option, cause, remedy) from None
