"""Which files hold a checkpoint's weights. Errors name the file, which vLLM's do not."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.settings.json_files import bad_file, is_present, read_listing

INDEX = "model.safetensors.index.json"
_MODELSLIM_INDEXES = "quant_model_weight*.index.json"


def weight_files(folder: Path) -> list[Path]:
    """Those that the index lists, or all without one. Each is whole, and no two disagree."""
    if is_present(folder / INDEX):
        files = _listed_files(folder / INDEX)
    else:
        # ModelSlim's own index need not list the rotation or the draft, which it adds later.
        found = set(folder.glob("[!.]*.safetensors"))  # like vLLM, pass over macOS's "._" files
        files = sorted(found.union(*map(_listed_files, folder.glob(_MODELSLIM_INDEXES))))
    if not files and (pickles := sorted([*folder.glob("*.bin"), *folder.glob("*.pt")])):
        raise ConfigurationError(
            str(pickles[0]),
            "vllm-ascend-sfa never loads pickles, and the folder has no safetensors files",
            "Convert the weights to safetensors",
        )
    if not files:
        raise ConfigurationError(str(folder), "it has no safetensors files", "Download the weights")

    holders: dict[str, Path] = {}
    for path in files:
        for name in _tensor_names(path):
            first = holders.setdefault(name, path)
            if first != path and not torch.equal(_bytes_of(first, name), _bytes_of(path, name)):
                raise ConfigurationError(
                    name,
                    f"{first.name} and {path.name} hold different values for it",
                    "Take the outdated one out of the checkpoint",
                )
    return files


def _listed_files(index: Path) -> list[Path]:
    listing = read_listing(index).get("weight_map")
    if not isinstance(listing, dict) or not all(isinstance(each, str) for each in listing.values()):
        raise bad_file(str(index), "its weight_map does not name a file for each tensor")
    names = sorted(set(listing.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise bad_file(str(index), f"it lists {name!r}, which is outside its folder")
        if not is_present(index.parent / name):
            raise ConfigurationError(
                str(index.parent / name), f"it is missing, and {index.name} lists it", "Download it"
            )
    return [index.parent / name for name in names]


def _tensor_names(path: Path) -> list[str]:
    try:
        with safe_open(path, "pt") as file:  # holds the header against the file's length
            return list(file.keys())
    except (SafetensorError, OSError) as error:
        raise ConfigurationError(
            str(path),
            f"it is not a whole safetensors file ({error})",
            "Download it again, with Git LFS if it came from a clone",
        ) from None


def _bytes_of(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name).flatten().view(torch.uint8)
