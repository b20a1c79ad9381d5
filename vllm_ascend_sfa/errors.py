"""The one error that the plugin raises for users, and how it reaches them."""

import logging
import sys
from types import TracebackType

from vllm_ascend_sfa.log import logger

_LONGEST_PART = 400


class ConfigurationError(ValueError):
    """A setting that cannot work, reported with its name, the cause and the remedy."""

    def __init__(self, option: str, cause: str, remedy: str) -> None:
        super().__init__(option, cause, remedy)

    def __str__(self) -> str:
        option, cause, remedy = map(_short_line, self.args)
        return f"{option}: {cause}. {remedy}."


def _short_line(part: str) -> str:
    """A part may quote a user's value, of any length and with line breaks."""
    if len(part) > _LONGEST_PART:
        part = f"{part[: _LONGEST_PART // 2]} ... {part[-_LONGEST_PART // 2 :]}"
    return " ".join(part.splitlines())


def omit_tracebacks_of_refusals() -> None:
    """End a program that a refusal stops with that line alone, unless it logs at DEBUG level."""
    previous = sys.excepthook

    def report(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        refusal = _refusal_in(error)
        if refusal is None or logger.isEnabledFor(logging.DEBUG):
            previous(kind, error, trace)
        else:
            print(f"vllm-ascend-sfa: {refusal}", file=sys.stderr)

    sys.excepthook = report


def _refusal_in(error: BaseException) -> ConfigurationError | None:
    from pydantic import ValidationError

    # vLLM's configs are pydantic models, which wrap what their checks raise.
    if isinstance(error, ValidationError):
        error = error.errors()[0].get("ctx", {}).get("error", error)
    return error if isinstance(error, ConfigurationError) else None
