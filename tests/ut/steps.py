"""Steps and caches for tests, and a record of the matrix products that code launches."""

from dataclasses import dataclass, field
from itertools import accumulate, groupby

import torch
from hypothesis import settings

from tests.ut import formulas
from vllm_ascend_sfa.cache.batch import PagedBatch, QueryRun
from vllm_ascend_sfa.device.kernel_mode import KernelMode
from vllm_ascend_sfa.ops.catalogue import portable_operators
from vllm_ascend_sfa.ops.dcp import MERGE_SHARDS
from vllm_ascend_sfa.ops.dcp.message import pack
from vllm_ascend_sfa.ops.indexer import QUANTISE_QUERY, SELECT_TOPK
from vllm_ascend_sfa.ops.indexer.query import IndexerQuery
from vllm_ascend_sfa.ops.prolog.arguments import LayerNorm, Rope
from vllm_ascend_sfa.ops.quantise import is_c8

OPS = portable_operators()
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
POISON = 0xFF  # NaN in every float type, and so in the scales of the int8 caches

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def poisoned_cache(cache_format, num_blocks, block_size):
    size = num_blocks * block_size * cache_format.bytes_per_token
    return cache_format.split(torch.full((size,), POISON, dtype=torch.uint8), block_size)


def row_bytes(cache):
    """A cache's planes side by side, as [slots, bytes per token]."""
    return torch.cat([plane.flatten(0, 1).view(torch.uint8) for plane in cache], 1)


def written_slots(cache):
    return (row_bytes(cache) != POISON).any(1).nonzero().flatten().tolist()


def shuffled_table(requests, columns, seed=0):
    """Distinct block ids in no order. Block 0 is vLLM's null block."""
    ids = torch.randperm(requests * columns, generator=torch.Generator().manual_seed(seed)) + 1
    return ids.view(requests, columns).tolist()


@dataclass
class Step:
    """`requests` holds (queries, length with them) pairs, and `table` the scheduler's blocks."""

    requests: list[tuple[int, int]]
    table: list[list[int]]
    padding: int = 0  # tokens after the last request's
    prefilling: list[bool] = field(default_factory=list)  # by default, where queries > 1

    def __post_init__(self):
        self.query_lens, self.lengths = map(list, zip(*self.requests, strict=True))
        self.query_starts = [0, *accumulate(self.query_lens)]
        self.prefilling = self.prefilling or [queries > 1 for queries in self.query_lens]
        self.tokens = [
            (request, position)
            for request, (queries, length) in enumerate(self.requests)
            for position in range(length - queries, length)
        ]
        self.num_tokens = len(self.tokens) + self.padding
        self.num_blocks = max(map(max, self.table)) + 1

    @classmethod
    def shuffled(cls, requests, page, **options):
        """With blocks of `page` positions, and a last column that no request has reached."""
        columns = max(length for _, length in requests) // page + 2
        return cls(requests, shuffled_table(len(requests), columns), **options)

    @classmethod
    def recorded(cls, inputs):
        """From the inputs of an upstream case."""
        starts = inputs["query_start_loc"]
        requests = [
            (starts[row + 1] - starts[row], length) for row, length in enumerate(inputs["seq_lens"])
        ]
        padding = len(inputs["positions"]) - starts[-1]
        return cls(requests, inputs["block_table"], padding, inputs.get("is_prefilling", []))

    @property
    def batch(self):
        return PagedBatch(int32(self.query_starts[1:]), int32(self.lengths), int32(self.table))

    def runs_and_bounds(self):
        groups = [list(group) for _, group in groupby(self.requests, lambda request: request[0])]
        runs = [QueryRun(len(group), group[0][0]) for group in groups]
        return runs, [max(group)[1] for group in groups]

    def context(self, width, seed=0, dtype=torch.float32):
        """For each request, a random row for each of its positions."""
        return randn(sum(self.lengths), width, seed=seed, dtype=dtype).split(self.lengths)

    def context_slots(self, block_size, dcp_size=1, interleave=1, rank=0):
        """The main cache's slots for all positions, request after request."""
        return int32(
            [
                formulas.main_slot(blocks, position, block_size, dcp_size, interleave, rank)
                for blocks, length in zip(self.table, self.lengths, strict=True)
                for position in range(length)
            ]
        )

    def indexer_slots(self, block_size, dcp_size):
        return [
            formulas.indexer_slot(self.table[request], position, block_size, dcp_size)
            for request, position in self.tokens
        ]

    def random_picks(self, top_k):
        generator = torch.Generator().manual_seed(0)
        picks = torch.full((self.num_tokens, top_k), -1, dtype=torch.int32)
        for token, (_, position) in enumerate(self.tokens):
            picks[token, : position + 1] = torch.randperm(position + 1, generator=generator)[:top_k]
        return picks


class Products(KernelMode):
    """The operand dtypes and the FLOPs of the matrix products launched in its scope."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()
        self.flops = 0

    def launch(self, kernel, args, kwargs):
        if kernel.overloadpacket.__name__.rstrip("_") in ("mm", "bmm", "addmm", "baddbmm"):
            left, right = args[-2:]
            self.dtypes |= {left.dtype, right.dtype}
            self.flops += 2 * left.numel() * right.shape[-1]
        return kernel(*args, **kwargs)


def select_topk(query, weights, cache, *others):
    """The portable indexer on a float query, which is first quantised as the cache is."""
    prepared = IndexerQuery(weights, query)
    if is_c8(cache):
        prepared = OPS[QUANTISE_QUERY](query, weights, cache[0].dtype)
    OPS[SELECT_TOPK](prepared, cache, *others)


def run_indexer(layer, query, key, weights, out):
    """With a rope and a norm that change nothing in a key whose mean is zero."""
    rope = Rope.of_position_zero(key)
    layer.store_step(key, LayerNorm(torch.full((128,), 2.0**20), torch.zeros(128), 2.0**40), rope)
    layer(layer.own_queries(query), layer.own_queries(weights), layer.own_rope(rope), out)


def merge_partials(outputs, lse):
    """The ranks' outputs [D, T, N, 512] and log-sum-exp [D, T, N], through a DCP message."""
    messages = [pack(*own, 1, outputs.shape[2]) for own in zip(outputs, lse, strict=True)]
    return OPS[MERGE_SHARDS](torch.cat(messages))
