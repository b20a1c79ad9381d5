"""The classes into which vLLM's settings fall. Each takes names that are separated by spaces."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from vllm.config import VllmConfig

from vllm_ascend_sfa.errors import ConfigurationError

# Of a setting's value, whose type is the field's, and the whole configuration.
Condition = Callable[[Any, VllmConfig], object]
_Parsed = TypeVar("_Parsed")


@dataclass(frozen=True)
class Works:
    """It changes what a worker does, and `test` runs it."""

    names: str
    test: str


@dataclass(frozen=True)
class Harmless:
    """It is left to vLLM, because nothing that this plugin replaces depends on it."""

    names: str
    reason: str


@dataclass(frozen=True)
class Ignored:
    """It only tunes code that does not run here. Start-up lists it if the user has set it.

    A field is put back to `default`, or else to vLLM's, so that it takes no partial effect.
    With `when`, only some values are, and the setting has a second class for the others.
    """

    names: str
    default: object = ...
    when: Condition | None = None
    # A value that vLLM sets by itself is put back without a word.
    is_vllms_choice: Condition = lambda value, config: False


@dataclass(frozen=True)
class Refused:
    """Start-up stops if it is set. With `when`, the setting has a second class for other values.

    `feature` and `option` may hold "{value}". The option's name is derived where it is not given.
    """

    names: str
    feature: str
    when: Condition | None = None
    option: str = ""
    remedy: str = ""

    def check(self, value: object, config: VllmConfig, option: str, remedy: str) -> None:
        if self.when(value, config) if self.when else value:
            raise unsupported(
                self.option.format(value=value) or option,
                self.feature.format(value=value),
                self.remedy or remedy,
            )


@dataclass(frozen=True)
class Section:
    """A nested configuration, whose fields have classes of their own."""

    names: str


SettingClass = Works | Harmless | Ignored | Refused | Section


def other_than(*allowed: object) -> Condition:
    return lambda value, config: value not in allowed


def one_of(*values: object) -> Condition:
    return lambda value, config: value in values


def parsed_as(kind: type[_Parsed], given: Mapping[str, object], source: str) -> _Parsed:
    """A refusal names the first wrong key, and the `source` that it is in."""
    try:
        return TypeAdapter(kind).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        option = " in ".join([*map(str, first["loc"][:1]), source])
        raise ConfigurationError(option, first["msg"], "Correct it") from None


def unsupported(option: str, feature: str, remedy: str) -> ConfigurationError:
    return ConfigurationError(option, f"vllm-ascend-sfa does not support {feature}", remedy)
