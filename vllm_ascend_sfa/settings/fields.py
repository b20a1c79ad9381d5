"""Refusing and ignoring the fields of vLLM's configuration, as their classes say."""

from collections.abc import Iterator
from typing import NamedTuple

from vllm.config import VllmConfig

from vllm_ascend_sfa.settings.classes import Ignored, Refused, Section, SettingClass
from vllm_ascend_sfa.settings.field_classes import FIELD_CLASSES

# Users write these as JSON objects. The fields of the others have a flag each.
_OBJECTS = (
    "attention_config",
    "aux_output_config",
    "compilation_config",
    "diffusion_config",
    "kernel_config",
    "profiler_config",
    "speculative_config",
)


class Field(NamedTuple):
    section_name: str
    section: object
    name: str
    kind: SettingClass

    @property
    def value(self) -> object:
        return getattr(self.section, self.name)

    @property
    def option(self) -> str:
        if self.section_name in _OBJECTS:
            return f"{self.name} in {_flag(self.section_name)}"
        return _flag(self.name)

    @property
    def short_name(self) -> str:
        is_key = self.section_name in _OBJECTS
        return f"{self.section_name}.{self.name}" if is_key else _flag(self.name)


def classified_fields(section: object, section_name: str = "") -> Iterator[Field]:
    names = (each.__name__ for each in type(section).__mro__)  # users may subclass a section
    for kind in FIELD_CLASSES[next(name for name in names if name in FIELD_CLASSES)]:
        for name in kind.names.split():
            if not isinstance(kind, Section):
                yield Field(section_name, section, name, kind)
            elif (inner := getattr(section, name)) is not None:
                yield from classified_fields(inner, name)


def refuse_fields(config: VllmConfig) -> None:
    for field in classified_fields(config):
        if isinstance(field.kind, Refused):
            field.kind.check(field.value, config, field.option, "Leave it out")


def ignore_fields(config: VllmConfig) -> list[str]:
    """Returns the names of those that the user had set."""
    changes, names = [], []
    untouched: dict[type, object] = {}
    for field in classified_fields(config):
        kind, owner = field.kind, type(field.section)
        if not isinstance(kind, Ignored) or (kind.when and not kind.when(field.value, config)):
            continue
        if (default := kind.default) is ...:
            untouched[owner] = untouched.get(owner) or owner()
            default = getattr(untouched[owner], field.name)
        if field.value != default:
            changes.append((field, default))
            if not kind.is_vllms_choice(field.value, config):
                names.append(field.short_name)
    for field, default in changes:  # only now, since one field's condition may read another
        setattr(field.section, field.name, default)
    return names


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
