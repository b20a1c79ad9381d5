"""Describing the caches, from the layers that own them."""

from collections import defaultdict
from collections.abc import Sequence

from vllm.model_executor.models.utils import extract_layer_index

from vllm_ascend_sfa.indexer.layer import IndexerLayer
from vllm_ascend_sfa.paged.layer import CacheLayer


def format_names(layers: Sequence[CacheLayer]) -> str:
    return ", ".join(dict.fromkeys(layer.spec.format.name for layer in layers))


def describe_caches(layers: Sequence[CacheLayer]) -> str:
    """Such as "main int8 (656 bytes a token) in layers 0-60; indexer ..."."""
    numbers = defaultdict(list)
    for layer in layers:
        role = "indexer" if isinstance(layer, IndexerLayer) else "main"
        row = layer.spec.format
        window = f", window {layer.window}" if layer.window else ""
        kind = f"{role} {row.name} ({row.bytes_per_token} bytes a token{window})"
        numbers[kind].append(extract_layer_index(layer.layer_name))
    return "; ".join(f"{kind} in layers {_ranges(each)}" for kind, each in numbers.items())


def _ranges(numbers: list[int]) -> str:
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    pairs = zip(firsts, lasts, strict=True)
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in pairs)
