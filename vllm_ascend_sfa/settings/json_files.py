"""Reading a model's JSON files, however an editor has saved them."""

import json
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from vllm_ascend_sfa.errors import ConfigurationError

# ModelSlim's description is the largest listing, with about 100 bytes for each of 250,000 tensors.
_LARGEST_LISTING_MIB = 128
# transformers and vLLM copy a configuration many times over, value by value, so values cost time
# however short they are. The longest real lists name about a thousand modules.
_LARGEST_CONFIG_MIB, _MOST_CONFIG_VALUES = 1, 20_000
# They copy by recursion.
_DEEPEST_CONFIG = 32


def read_object(path: str | PathLike[str]) -> dict[str, Any]:
    """A configuration, such as config.json."""
    content = _read(path, _LARGEST_CONFIG_MIB)
    if sum(map(content.count, b",[{")) > _MOST_CONFIG_VALUES:
        raise bad_file(str(path), f"it holds more than {_MOST_CONFIG_VALUES:,} values")
    parsed = _parse(path, content)
    if any(isinstance(each, dict | list) for each in values_at_depth(parsed, _DEEPEST_CONFIG)):
        raise bad_file(str(path), f"it is nested more than {_DEEPEST_CONFIG} deep")
    return parsed


def read_listing(path: str | PathLike[str]) -> dict[str, Any]:
    """A file with an entry for each tensor."""
    return _parse(path, _read(path, _LARGEST_LISTING_MIB))


def values_at_depth(value: object, depth: int) -> list[object]:
    """Those inside that many containers. It does not recurse, so any nesting is safe."""
    level = [value]
    for _ in range(depth):
        containers = (each for each in level if isinstance(each, dict | list | tuple))
        members = (each.values() if isinstance(each, dict) else each for each in containers)
        level = list(chain.from_iterable(members))
    return level


def is_present(path: Path) -> bool:
    """Whether an optional file is there. A link to nothing shows that it should have been."""
    if path.is_symlink() and not path.exists():
        cause = f"it is a link to {path.readlink()}, which does not exist"
        raise ConfigurationError(str(path), cause, "Copy or download the file again")
    return path.exists()


def bad_file(name: str, cause: str) -> ConfigurationError:
    return ConfigurationError(name, cause, "Use the file that came with these weights")


def _read(path: str | PathLike[str], largest_mib: int) -> bytes:
    if not Path(path).is_file():
        raise bad_file(str(path), "it is not a file")
    if Path(path).stat().st_size > largest_mib << 20:
        raise bad_file(str(path), f"it is larger than {largest_mib} MiB")
    return Path(path).read_bytes()


def _parse(path: str | PathLike[str], content: bytes) -> dict[str, Any]:
    try:
        # Given bytes, json finds the encoding itself: UTF-8, 16 or 32, with or without a BOM.
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise bad_file(str(path), f"it is not JSON ({error})") from None
    if not isinstance(parsed, dict):
        raise bad_file(str(path), "it is not a JSON object")
    return parsed
