"""Reading a model's JSON files, however an editor has saved them."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

from vllm_ascend_sfa.errors import ConfigurationError

# ModelSlim's description is the largest, with about 100 bytes for each of 250,000 tensors.
_LARGEST_FILE_MIB = 128


def read_object(path: str | PathLike[str]) -> dict[str, Any]:
    if Path(path).stat().st_size > _LARGEST_FILE_MIB << 20:
        raise bad_file(str(path), f"it is larger than {_LARGEST_FILE_MIB} MiB")
    try:
        # Given bytes, json finds the encoding itself: UTF-8, 16 or 32, with or without a BOM.
        content = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise bad_file(str(path), f"it is not JSON ({error})") from None
    if not isinstance(content, dict):
        raise bad_file(str(path), "it is not a JSON object")
    return content


def bad_file(name: str, cause: str) -> ConfigurationError:
    return ConfigurationError(name, cause, "Use the file that came with these weights")
