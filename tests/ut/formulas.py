"""The layouts and operators written out plainly. Nothing here imports the package."""

import numpy as np
import torch

HADAMARD = torch.tensor(
    [[(-1) ** (i & j).bit_count() * 0.08837890625 for j in range(128)] for i in range(128)],
    dtype=torch.float64,
)


def owner(position, dcp_size, interleave):
    return position // interleave % dcp_size


def local(position, dcp_size, interleave):
    return position // (interleave * dcp_size) * interleave + position % interleave


def main_slot(table, position, block_size, dcp_size, interleave, rank):
    if owner(position, dcp_size, interleave) != rank:
        return -1
    column, offset = divmod(local(position, dcp_size, interleave), block_size)
    return table[column] * block_size + offset


def replicated_table(table, dcp_size):
    return [table[c // dcp_size] * dcp_size + c % dcp_size for c in range(dcp_size * len(table))]


def indexer_slot(table, position, block_size, dcp_size):
    column, offset = divmod(position, block_size)
    return replicated_table(table, dcp_size)[column] * block_size + offset


def int8_steps(x):
    """int8 values and fp32 scales, as arrays, for the finite and non-zero rows of x."""
    x = x.float().numpy()
    scale = np.abs(x).max(-1, keepdims=True) / np.float32(127)
    return np.rint(x / scale).astype(np.int8), scale


def fp8_steps(x):
    """e4m3 values and their bytes, and fp32 scales, as `int8_steps`. Ties go to the even byte."""
    x = x.float().numpy()
    scale = np.abs(x).max(-1, keepdims=True) / np.float32(448)
    size = np.abs(x / scale).astype(np.float64)
    exponent = np.maximum(np.frexp(np.maximum(size, 2.0**-20))[1] - 1, -6)
    eighths = np.rint(size / 2.0**exponent * 8)
    codes = (eighths + 8 * (exponent + 6) + 128 * np.signbit(x)).astype(np.uint8)
    return np.copysign(eighths / 8 * 2.0**exponent, x), codes, scale


def stored_main(latent, rope):
    """What an int8 main cache reads back, in fp64."""
    steps, scale = int8_steps(latent.unflatten(-1, (4, 128)))
    rope = rope.bfloat16() if rope.dtype == torch.float32 else rope
    return torch.from_numpy(steps * scale.astype(np.float64)).flatten(-2), rope.double()


def stored_indexer(x):
    """An indexer key or query head after int8 with an fp16 scale, in fp64."""
    steps, scale = int8_steps(x)
    return torch.from_numpy(steps * scale.astype(np.float16).astype(np.float64))


def attention(step, query, keys, picks, scale):
    """The fp64 output and log-sum-exp of query [T, N, 576] over keys[request] [L, 576]."""
    out = torch.zeros(*query.shape[:2], 512, dtype=torch.float64)
    lse = torch.full(query.shape[:2], -torch.inf, dtype=torch.float64)
    for token, (request, _) in enumerate(step.tokens):
        rows = keys[request][picks[token][picks[token] >= 0]].double()
        logits = query[token].double() @ rows.T * scale
        out[token], lse[token] = logits.softmax(-1) @ rows[:, :512], logits.logsumexp(-1)
    return out, lse


def indexer_scores(step, query, weights, keys):
    """For each live token, the fp64 scores of the keys that it sees."""
    return [
        weights[token].double()
        @ (query[token].double() @ keys[request][: position + 1].double().T).relu()
        for token, (request, position) in enumerate(step.tokens)
    ]


def assert_best(picks, scores, tolerance=1e-5):
    """Rows hold distinct visible positions, then -1, and no key left out beats a picked one.

    `tolerance` is relative to a row's largest score. Rows beyond `scores` are padding.
    """
    for row, row_scores in zip(picks.tolist(), scores, strict=False):
        count = min(len(row), len(row_scores))
        picked = set(row[:count])
        assert row[count:] == [-1] * (len(row) - count)
        assert len(picked) == count and picked <= set(range(len(row_scores)))
        last_winner = row_scores.topk(count).values[-1]
        assert row_scores[row[:count]].min() >= last_winner - tolerance * row_scores.abs().max()
    assert (picks[len(scores) :] == -1).all()
