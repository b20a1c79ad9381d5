"""The caches of a DCP group, all in this process."""

import torch

from tests.ut import formulas
from tests.ut.steps import OPS, poisoned_cache, randn
from vllm_ascend_sfa.attention.prefill import attend_by_plan
from vllm_ascend_sfa.cache.batch import paged_slots, request_of_tokens
from vllm_ascend_sfa.cache.formats import main_format
from vllm_ascend_sfa.ops.attention import PARTIAL_ATTENTION
from vllm_ascend_sfa.ops.cache_write import write_main

SCALE = 0.07


class Shards:
    """The poisoned caches of a DCP group, holding random rows for the requests of `step`."""

    def __init__(self, step, layout, dtype=torch.float32):
        self.step, self.layout = step, layout
        # Requests that share a block agree on its rows.
        page = layout.gathered.rows_per_page
        rows = randn(step.num_blocks * page, 576)[step.context_slots(page)].split(512, -1)
        self.caches = []
        for rank in range(layout.dcp_size):
            cache = poisoned_cache(main_format(dtype), step.num_blocks, layout.block_size)
            slots = step.context_slots(layout.block_size, layout.dcp_size, layout.interleave, rank)
            write_main(OPS, *rows, slots, cache)
            self.caches.append(cache)
        stored = formulas.stored_main(*rows) if dtype == torch.int8 else rows
        self.keys = torch.cat(stored, -1).split(step.lengths)

    def expected(self, query, picks):
        return formulas.attention(self.step, query, self.keys, picks, SCALE)[0].float()

    def partials(self, query, picks):
        """Every rank's output and log-sum-exp, stacked."""
        batch, results = self.step.batch, []
        requests = request_of_tokens(batch.query_ends, len(picks)).unsqueeze(1)
        for rank, cache in enumerate(self.caches):
            local = self.layout.local_picks(picks, rank)
            slots = paged_slots(batch.block_table, self.layout.block_size, requests, local)
            results.append(OPS[PARTIAL_ATTENTION](*query.split(512, -1), cache, slots, SCALE))
        return [torch.stack(parts) for parts in zip(*results, strict=True)]

    def all_gather(self, *gathers):
        """Rank 0's collective for these gathers. What its peers send is ready beforehand."""
        sent = [[p[blocks][None] for blocks in gathers for p in cache] for cache in self.caches[1:]]
        return lambda own, dim: torch.cat([own, *(planes.pop(0) for planes in sent)], dim)

    def attend(self, built, query, picks):
        arguments = *query.split(512, -1), self.caches[0], picks, SCALE
        all_gather = self.all_gather(*(use.blocks for use in built.prefill.uses))
        return attend_by_plan(OPS, built.prefill, *arguments, all_gather)
