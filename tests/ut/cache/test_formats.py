import pytest
import torch

from vllm_ascend_sfa.cache.formats import FP8, indexer_format, main_format

FORMATS = [
    (main_format(torch.int8), "int8", 656, [(torch.int8, 656)]),
    (indexer_format(torch.int8), "int8", 130, [(torch.int8, 128), (torch.float16, 1)]),
    (main_format(FP8), "fp8", 656, [(FP8, 656)]),
    (indexer_format(FP8), "fp8", 132, [(FP8, 128), (torch.float32, 1)]),
    (main_format(torch.bfloat16), "bfloat16", 1152, [(torch.bfloat16, 512), (torch.bfloat16, 64)]),
    (indexer_format(torch.bfloat16), "bfloat16", 256, [(torch.bfloat16, 128)]),
    (main_format(torch.float32), "float32", 2304, [(torch.float32, 512), (torch.float32, 64)]),
]


@pytest.mark.parametrize(("cache_format", "name", "size", "planes"), FORMATS)
def test_planes_are_contiguous_and_cover_the_memory_once(cache_format, name, size, planes):
    assert (cache_format.name, cache_format.bytes_per_token) == (name, size)
    memory = torch.zeros(3, 1, 16, size, dtype=torch.uint8)
    cache = cache_format.split(memory, 16)

    assert [(plane.dtype, plane.shape) for plane in cache] == [
        (dtype, (3, 16, width)) for dtype, width in planes
    ]
    for plane in cache:
        assert plane.is_contiguous()
        plane.view(torch.uint8).add_(1)
    assert (memory == 1).all()
