"""Lightning indexer: score keys tile by tile and keep each query's best.

Queries are taken a panel at a time. A panel's scores, and the per-head logits of one stretch of
keys, each fit in a tile, so memory does not grow with tokens times context.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.batch import PagedBatch, QueryRun
from vllm_ascend_sfa.cache.formats import Planes
from vllm_ascend_sfa.ops.quantise import fp16_scale, quantise
from vllm_ascend_sfa.ops.workspace import tile_elements

# Narrower products than this run well below the machine's matmul rate.
_KEYS_PER_PRODUCT = 512


def select_topk(
    query: Tensor,
    weights: Tensor,
    cache: Planes,
    batch: PagedBatch,
    out: Tensor,
    runs: Sequence[QueryRun],
    context_bounds: Sequence[int],
) -> None:
    tile = tile_elements(query.device)
    first_request = first_token = 0
    for run, context in zip(runs, context_bounds, strict=True):
        requests = slice(first_request, first_request + run.num_requests)
        tokens = slice(first_token, first_token + run.num_requests * run.query_len)
        first_request, first_token = requests.stop, tokens.stop
        if run.query_len == 0:
            continue
        run_query, run_weights, run_out = (
            tensor[tokens].unflatten(0, run) for tensor in (query, weights, out)
        )
        table = batch.block_table[requests]
        later_queries = torch.arange(run.query_len - 1, -1, -1, dtype=out.dtype, device=out.device)
        visible = (batch.key_lens[requests, None] - later_queries).unsqueeze(-1)
        rows = min(tile // max(context, 1), tile // (query.shape[1] * _KEYS_PER_PRODUCT))
        for panel in _panels(run, max(rows, 1)):
            reach = context - (run.query_len - panel[1].stop)
            picks = torch.arange(out.shape[1], dtype=out.dtype, device=out.device)
            if reach > out.shape[1]:
                scores = _scores(
                    run_query[panel], run_weights[panel], cache, table[panel[0], :], reach, tile
                )
                picks = _best(scores, visible[panel], picks)
            run_out[panel] = torch.where(picks < visible[panel], picks, -1)
    out[first_token:].fill_(-1)


def _panels(run: QueryRun, rows: int) -> Iterator[tuple[slice, slice]]:
    """Cover a run's requests and queries with rectangles of at most `rows` tokens."""
    queries = min(rows, run.query_len)
    requests = rows // queries
    for request in range(0, run.num_requests, requests):
        for start in range(0, run.query_len, queries):
            stop = min(start + queries, run.query_len)
            yield slice(request, request + requests), slice(start, stop)


def _scores(
    query: Tensor, weights: Tensor, cache: Planes, table: Tensor, reach: int, tile: int
) -> Tensor:
    """Scores [R, Q, reach] of query [R, Q, N, 128] against each request's first `reach` keys."""
    requests, queries, heads, width = query.shape
    keys, *key_scales = cache
    block_size = keys.shape[1]
    if key_scales:
        # Scales are never negative, so they move out of the relu.
        query, query_scale = quantise(query)
        weights = weights.half().float() * fp16_scale(query_scale).squeeze(-1)
    query = query.float().reshape(requests, queries * heads, width)
    weights = weights.float().reshape(requests * queries, 1, heads)

    num_blocks = -(-reach // block_size)
    step = max(tile // (requests * max(queries * heads, width) * block_size), 1)
    stretches = []
    for start in range(0, num_blocks, step):
        blocks = table[:, start : min(start + step, num_blocks)].reshape(-1)
        stretch = keys.index_select(0, blocks).view(requests, -1, width).float()
        logits = torch.bmm(query, stretch.transpose(1, 2)).relu_()
        scores = torch.bmm(weights, logits.view(requests * queries, heads, -1))
        scores = scores.view(requests, queries, -1)
        if key_scales:
            scores.mul_(key_scales[0].index_select(0, blocks).view(requests, 1, -1))
        stretches.append(scores)
    return torch.cat(stretches, -1)[..., :reach]


def _best(scores: Tensor, visible: Tensor, first_k: Tensor) -> Tensor:
    """The best K visible positions of each row, or `first_k` where no more than K are visible."""
    top_k = first_k.shape[0]
    positions = torch.arange(scores.shape[-1], dtype=visible.dtype, device=scores.device)
    scores.masked_fill_(positions >= visible, -torch.inf)
    best = scores.topk(top_k, sorted=False).indices.to(first_k.dtype)
    # A visible key can itself score minus infinity. Its tie with a hidden key must not leave a gap.
    return torch.where(visible > top_k, torch.minimum(best, visible - 1), first_k)
