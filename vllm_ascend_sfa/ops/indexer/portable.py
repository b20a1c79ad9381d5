"""Lightning indexer: score keys tile by tile and keep each query's best.

Queries are taken a panel at a time. A panel's scores, and the per-head logits of one stretch of
keys, each fit in a tile, so memory does not grow with tokens times context.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.batch import PagedBatch, QueryRun
from vllm_ascend_sfa.cache.formats import Planes, take_rows
from vllm_ascend_sfa.ops.indexer.query import IndexerQuery
from vllm_ascend_sfa.ops.quantise import head_weights, quantise_indexer_rows
from vllm_ascend_sfa.ops.workspace import tile_elements

# Narrower products than this run well below the machine's matmul rate.
_KEYS_PER_PRODUCT = 512


def quantise_query(query: Tensor, weights: Tensor, c8: torch.dtype) -> IndexerQuery:
    values, scales = quantise_indexer_rows(query, c8)
    return IndexerQuery(head_weights(weights, c8), values, scales.squeeze(-1))


def select_topk(
    query: IndexerQuery,
    cache: Planes,
    batch: PagedBatch,
    out: Tensor,
    runs: Sequence[QueryRun],
    context_bounds: Sequence[int],
    window: int | None = None,
    settled: Tensor | None = None,
) -> None:
    weights, values, scales = query
    if scales is not None:
        # Scales are never negative, so they move out of the relu.
        weights = weights.float() * scales
    tile = tile_elements(values.device)
    first_request = first_token = 0
    for run, context in zip(runs, context_bounds, strict=True):
        requests = slice(first_request, first_request + run.num_requests)
        tokens = slice(first_token, first_token + run.num_requests * run.query_len)
        first_request, first_token = requests.stop, tokens.stop
        if run.query_len == 0:
            continue
        run_query, run_weights, run_out = (
            tensor[tokens].unflatten(0, run) for tensor in (values, weights, out)
        )
        if context == 0:
            run_out.fill_(-1)
            continue
        table = batch.block_table[requests]
        later_queries = torch.arange(run.query_len - 1, -1, -1, dtype=out.dtype, device=out.device)
        visible = (batch.key_lens[requests, None] - later_queries).unsqueeze(-1)
        rows = tile // (values.shape[1] * _KEYS_PER_PRODUCT)
        scored = context if window is None else min(context, window + rows + cache[0].shape[1])
        rows = min(rows, tile // max(scored, 1))
        # Each request of a panel also brings at least one block of its own keys.
        rows = min(rows, tile // cache[0][0].numel() * run.query_len)
        for panel in _panels(run, max(rows, 1)):
            reach = context - (run.query_len - panel[1].stop)
            tensors = run_query[panel], run_weights[panel], cache, table[panel[0]], visible[panel]
            run_out[panel] = _select(*tensors, out.shape[1], reach, window, tile)
    if first_token < len(out):
        out[first_token:].fill_(-1)
    if settled is not None:
        torch.maximum(out, settled, out=out)


def _panels(run: QueryRun, rows: int) -> Iterator[tuple[slice, slice]]:
    """Cover a run's requests and queries with rectangles of at most `rows` tokens."""
    queries = min(rows, run.query_len)
    requests = rows // queries
    for request in range(0, run.num_requests, requests):
        for start in range(0, run.query_len, queries):
            stop = min(start + queries, run.query_len)
            yield slice(request, request + requests), slice(start, stop)


def _select(
    query: Tensor,
    weights: Tensor,
    cache: Planes,
    table: Tensor,
    visible: Tensor,
    top_k: int,
    reach: int,
    window: int | None,
    tile: int,
) -> Tensor:
    """Picks [R, Q, K] for a panel whose queries see at most `reach` keys, `visible` [R, Q, 1]."""
    picks = torch.arange(top_k, dtype=visible.dtype, device=visible.device)
    if window is None:
        if reach > top_k:
            picks = _best(_scores(query, weights, cache, table, reach, tile), visible, picks)
        return torch.where(picks < visible, picks, -1)

    first = (visible - window).clamp_(min=0)
    count = visible - first
    if min(reach, window) > top_k:
        # Score only the blocks that the panel's windows touch, then cut out each query's own.
        block_size, span = cache[0].shape[1], min(reach, window)
        reach = span + query.shape[1] + block_size
        first_block = first[:, 0] // block_size
        columns = first_block + torch.arange(-(-reach // block_size), device=table.device)
        near = table.gather(1, columns.clamp_(max=table.shape[1] - 1))
        scores = _scores(query, weights, cache, near, reach, tile)
        own = first - first_block.unsqueeze(1) * block_size + torch.arange(span, device=near.device)
        picks = _best(scores.gather(2, own), count, picks)
    return torch.where(picks < count, picks + first, -1)


def _scores(
    query: Tensor, weights: Tensor, cache: Planes, table: Tensor, reach: int, tile: int
) -> Tensor:
    """Scores [R, Q, reach] of query [R, Q, N, 128] against each request's first `reach` keys."""
    requests, queries, heads, width = query.shape
    keys, *key_scales = cache
    block_size = keys.shape[1]
    query = query.float().reshape(requests, queries * heads, width)
    weights = weights.float().reshape(requests * queries, 1, heads)

    num_blocks = -(-reach // block_size)
    step = max(tile // (requests * max(queries * heads, width) * block_size), 1)
    stretches = []
    for start in range(0, num_blocks, step):
        blocks = table[:, start : min(start + step, num_blocks)].reshape(-1)
        live = slice(reach - start * block_size)
        stretch = take_rows(keys, blocks).view(requests, -1, width)[:, live].float()
        # A CPU's threads share a product best along its left side, so that is the longer one.
        if queries == 1:
            logits = torch.bmm(stretch, query.mT).relu_().mT
        else:
            logits = torch.bmm(query, stretch.mT).relu_()
        scores = torch.bmm(weights, logits.view(requests * queries, heads, -1))
        scores = scores.view(requests, queries, -1)
        if key_scales:
            scores.mul_(key_scales[0].index_select(0, blocks).view(requests, 1, -1)[..., live])
        stretches.append(scores)
    return torch.cat(stretches, -1) if len(stretches) > 1 else stretches[0]


def _best(scores: Tensor, visible: Tensor, first_k: Tensor) -> Tensor:
    """The best K visible positions of each row, or `first_k` where no more than K are visible."""
    top_k = first_k.shape[0]
    positions = torch.arange(scores.shape[-1], dtype=visible.dtype, device=scores.device)
    scores.masked_fill_(positions >= visible, -torch.inf)
    best = scores.topk(top_k, sorted=False).indices.to(first_k.dtype)
    # A visible key can itself score minus infinity. Its tie with a hidden key must not leave a gap.
    return torch.where(visible > top_k, torch.minimum(best, visible - 1), first_k)
