"""Dummy requests for a step's padding tokens.

The vendor's paged operators leave unwritten the rows that belong to no request. A dummy request has
as many keys as queries, and all its blocks are the null block, whose rows no live token reads.
"""

import numpy as np
import torch
import torch.nn.functional as F
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_ascend_sfa.cache.batch import PagedBatch


def fill_padding_rows(common: CommonAttentionMetadata) -> None:
    """Deal the padding to the empty requests that end a graph's batch, with no launch.

    A graph reads the runner's own buffers, so they change in place, on the host and on the device.
    The batch then has the shape of its capture, and the next builder finds nothing to do.
    """
    assert common.positions is not None and common.seq_lens_cpu_upper_bound is not None
    starts = common.query_start_loc_cpu.numpy()
    first = int(np.searchsorted(starts, starts[-1]))
    rows, padding = common.num_reqs - first, common.positions.shape[0] - starts[-1]
    if not rows or not padding:
        return
    starts[first:] += np.arange(rows + 1, dtype=starts.dtype) * padding // rows
    lengths = common.seq_lens_cpu_upper_bound.numpy()[first:]
    lengths[:] = np.diff(starts[first:])
    async_tensor_h2d(starts[first:], out=common.query_start_loc[first:])
    async_tensor_h2d(lengths, out=common.seq_lens[first:])


def with_padding_requests(
    batch: PagedBatch, covered: int, num_tokens: int, block_size: int
) -> tuple[PagedBatch, np.ndarray]:
    """Add requests for the tokens from `covered` to `num_tokens`. Also returns their lengths.

    Only an eager step has padding and no row for it: under PCP, all ranks take equally many tokens.
    """
    if covered >= num_tokens:
        return batch, np.empty(0, np.int32)
    longest = batch.block_table.shape[1] * block_size
    ends = np.arange(covered + longest, num_tokens + longest, longest).clip(max=num_tokens)
    lengths = np.diff(ends, prepend=covered).astype(np.int32)
    added = async_tensor_h2d(np.stack((ends, lengths), dtype=np.int32), batch.key_lens.device)
    covering = PagedBatch(
        torch.cat((batch.query_ends, added[0])),
        torch.cat((batch.key_lens, added[1])),
        F.pad(batch.block_table, (0, 0, 0, len(ends))),
    )
    return covering, lengths
