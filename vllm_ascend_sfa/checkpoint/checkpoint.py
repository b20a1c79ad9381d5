"""What a checkpoint says about itself, before any weight is read."""

import re
from dataclasses import dataclass, field
from typing import Any, Self

from vllm_ascend_sfa.checkpoint.formats import FLOAT, fp8
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.settings.json_files import bad_file

DESCRIPTION_FILE = "quant_model_description.json"

_INDEXER_DECLARATION = re.compile(r"model\.layers\.(\d{1,6})\.self_attn\.indexer\.quant_type")
# ModelSlim puts the quantised activations' letters in front, unless they are Q, K and V.
_INDEXER_C8 = re.compile(r"(QK_)?(INT8|FP8)_DYNAMIC|W8A8_MXFP8")


class Checkpoint:
    """A float checkpoint, and the base of the others."""

    indexer_c8_layers: frozenset[int] | None = None  # None if no layer declares a type
    has_rotation = False

    def scheme(self, matrix: str) -> str:
        """The scheme's name, known or not, for a matrix that can be quantised."""
        return FLOAT

    def declared(self, module: str) -> str | None:
        """The scheme that the checkpoint gives by name to any module, if it gives one."""
        return None


@dataclass(frozen=True)
class Fp8Blocks(Checkpoint):
    """The official releases: e4m3 values with a scale for each block."""

    unconverted: frozenset[str]

    @staticmethod
    def matches(config: dict[str, Any]) -> bool:
        blocks = list(config.get("weight_block_size") or ())
        return config.get("quant_method") == "fp8" and blocks == [fp8.BLOCK] * 2

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        names = config.get("modules_to_not_convert") or config.get("ignored_layers") or ()
        return cls(frozenset(names))

    def scheme(self, matrix: str) -> str:
        while matrix and matrix not in self.unconverted:
            matrix = matrix.rpartition(".")[0]
        return FLOAT if matrix else fp8.SCHEME.name


@dataclass(frozen=True)
class ModelSlim(Checkpoint):
    schemes: dict[str, str] = field(repr=False)
    indexer_c8_layers: frozenset[int] | None = None
    has_rotation: bool = False

    @classmethod
    def from_description(cls, entries: dict[str, object]) -> Self:
        """Keys that name no weight of the model and no setting below are ignored."""
        if (group_size := entries.get("group_size")) not in (None, 0, "0", -1):
            raise ConfigurationError(
                f"group_size in {DESCRIPTION_FILE}",
                f"it is {group_size!r}, and weights with a scale for each group are not supported",
                "Use a checkpoint quantised per channel",
            )
        schemes = {
            key.removesuffix(".weight"): _spelling(value)
            for key, value in entries.items()
            if key.endswith(".weight")
        }
        return cls(schemes, _c8_layers(entries), _spelling(entries.get("is_rot_used")) == "TRUE")

    def scheme(self, matrix: str) -> str:
        if matrix not in self.schemes:
            raise bad_file(DESCRIPTION_FILE, f"it has no entry for {matrix}.weight")
        return self.schemes[matrix]

    def declared(self, module: str) -> str | None:
        return self.schemes.get(module)


def _c8_layers(entries: dict[str, object]) -> frozenset[int] | None:
    is_c8 = {}
    for key, value in entries.items():
        if declaration := _INDEXER_DECLARATION.fullmatch(key):
            kind = _spelling(value)
            if kind != FLOAT and not _INDEXER_C8.fullmatch(kind):
                raise ConfigurationError(
                    f"{key} in {DESCRIPTION_FILE}",
                    f"the indexer cache has no type {value!r}",
                    "Use INT8_DYNAMIC or FLOAT",
                )
            is_c8[int(declaration[1])] = kind != FLOAT
    return frozenset(layer for layer in is_c8 if is_c8[layer]) if is_c8 else None


def _spelling(value: object) -> str:
    return str(value).strip().upper()
