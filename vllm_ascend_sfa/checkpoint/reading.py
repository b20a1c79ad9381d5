"""Holding a stream of tensors to the manifest, and gathering each quantised matrix from it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from torch import Tensor

from vllm_ascend_sfa.cache.formats import FP8
from vllm_ascend_sfa.checkpoint.formats.fp8 import widen
from vllm_ascend_sfa.checkpoint.manifest import ROTATION, Manifest
from vllm_ascend_sfa.checkpoint.scheme import Placement, Tensors
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.models import ModelSpec

Stream = Iterable[tuple[str, Tensor]]

_UNUSED = re.compile(
    r"\.(rotary_emb\.inv_freq"
    # The indexer cache is rotated by a Hadamard matrix of its own.
    r"|indexer\.[qk]_rot"
    # Static scales for a cache. These caches scale each token as it is written.
    r"|fa3?_[qkv]\.(scale|offset)|([qkv]|kv)_(scale|zero_point))$"
)
_MOST_NAMED = 5


def checked(
    stream: Stream, manifest: Manifest, is_unread: Callable[[str], bool]
) -> Iterator[tuple[str, Tensor]]:
    """The manifest's tensors, or an error for one that is misshapen, unknown or missing."""
    missing = {name for name, stored in manifest.tensors.items() if stored.required}
    is_foreign = _foreign(manifest.model, manifest.is_draft)
    for name, tensor in stream:
        if (stored := manifest.tensors.get(name)) is None:
            if is_foreign(name) or _UNUSED.search(name):
                continue
            raise _bad(name, "the model has no such tensor")
        if tensor.shape != stored.shape:
            raise _bad(name, f"its shape is {list(tensor.shape)}, not {list(stored.shape)}")
        if tensor.dtype not in stored.dtypes:
            wanted = " or ".join(map(str, stored.dtypes))
            raise _bad(name, f"its dtype is {tensor.dtype}, not {wanted}")
        missing.discard(name)
        yield name, tensor
    if names := sorted(name for name in missing if not is_unread(name)):
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        raise _bad(", ".join(names[:_MOST_NAMED]) + more, "missing from the checkpoint")


def place_quantised(
    stream: Stream, manifest: Manifest, placements: Mapping[str, Placement]
) -> Iterator[tuple[str, Tensor]]:
    """Store each quantised matrix once its tensors have come, and pass the float ones on.

    `placements` has this rank's quantised matrices. A matrix may be spread over several files.
    """
    waiting: dict[str, dict[str, Tensor]] = {}
    for name, tensor in stream:
        matrix, _, part = name.rpartition(".")
        if (parts := manifest.quantised.get(matrix)) is not None:
            if (place := placements.get(matrix)) is None:
                continue
            _check_values(name, tensor, manifest)
            if part in parts and (tensors := _gather(waiting, matrix, part, tensor, len(parts))):
                place(tensors)
        elif tensor.dtype != FP8 and part != "weight_scale_inv":
            yield name, tensor
        elif tensors := _gather(waiting, matrix, part, tensor, 2):
            _check_values(f"{matrix}.weight_scale_inv", tensors["weight_scale_inv"], manifest)
            weight = tensors["weight"]
            yield f"{matrix}.weight", widen(weight, tensors["weight_scale_inv"], weight.device)
    for matrix, tensors in waiting.items():
        if "weight_scale_inv" in tensors:
            raise _bad(f"{matrix}.weight_scale_inv", "the weight that it scales is not FP8")
        if matrix not in manifest.quantised:
            raise _bad(f"{matrix}.weight_scale_inv", "missing from the checkpoint")


def _gather(
    waiting: dict[str, dict[str, Tensor]], matrix: str, part: str, tensor: Tensor, count: int
) -> Tensors | None:
    tensors = waiting.setdefault(matrix, {})
    tensors[part] = tensor
    return waiting.pop(matrix) if len(tensors) == count else None


def _check_values(name: str, tensor: Tensor, manifest: Manifest) -> None:
    if fault := manifest.tensors[name].fault(tensor):
        raise _bad(name, fault)


def _foreign(model: ModelSpec, draft: bool) -> Callable[[str], bool]:
    """Tells the tensors that the other of target and draft loads, or that neither needs."""
    first = model.num_layers
    if draft:
        return lambda name: not name.startswith(f"model.layers.{first}.")
    prefixes = (
        *(f"model.layers.{first + each}." for each in range(model.num_draft_layers or 1)),
        *(f"model.layers.{layer}.self_attn.indexer." for layer in model.reusing_layers),
    )
    return lambda name: name == ROTATION or name.startswith(prefixes)


def _bad(name: str, cause: str) -> ConfigurationError:
    remedy = "Check that the weights are complete, and belong to this config.json and description"
    return ConfigurationError(name, cause, remedy)
