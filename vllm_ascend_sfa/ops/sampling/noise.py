"""vLLM's random numbers, which are functions of a seed and a position, with no generator state.

Both generators are defined on uint32, which NPUs lack. Products, sums and XORs have the same bits
in wrapping signed integers. Right shifts need care, and on A2 and A3 they run on the AI-CPU.
Constants are uploaded at their first use, which for a draft is the eager run before its capture.
"""

import functools

import numpy as np
import torch
from torch import Tensor

_SECOND_HASH_DOMAIN = 0x9E3779B9
_HASHED_BYTES = 16
_SCRAMBLE_FACTORS = (0xCC9E2D51, 0x1B873593)
_PHILOX_ROUNDS = 10
_LOW_WORD = 0xFFFFFFFF
# Just below 2**-31, so that the largest draw stays below 1 in fp32.
_UNIFORM_STEP = 4.6566127342e-10


def gumbel_noise(seeds: Tensor, positions: Tensor, vocab_size: int, use_fp64: bool) -> Tensor:
    """[rows, vocab_size] finite noise. In fp32, at most three tensors of that size are alive."""
    if use_fp64:  # Only on a CPU.
        low, high = (
            _join(*_hash(seeds, positions, vocab_size, domain))
            for domain in (0, _SECOND_HASH_DOMAIN)
        )
        uniform = ((high << 21) | (low >> 11)).double().add_(0.5).mul_(2.0**-53)
        return uniform.clamp_(max=1 - 2.0**-53).log_().neg_().log_().neg_()

    high, low = _hash(seeds, positions, vocab_size)
    # Each half converts exactly. The winners come from near zero, where fp32 keeps all 32 bits.
    low = low.float()
    uniform = low.add_(0.5).add_(high.float(), alpha=2**16)
    return uniform.mul_(-(2.0**-32)).clamp_(min=2.0**-24 - 1).log1p_().neg_().log_().neg_()


def acceptance_noise(seeds: Tensor, positions: Tensor) -> Tensor:
    """One number in (0, 1) for each row: the first word of Philox4x32, as in `triton.rand`."""
    factors, key_steps = _philox_constants(seeds.device)
    keys = seeds.unsqueeze(1).view(torch.int32).t().long() + key_steps
    # The counter's words are a, b, c and d, and a round treats (a, c) and (b, d) as pairs. Only a
    # and c are multiplied, so the high halves of the others may hold anything.
    positions = positions.long()
    multiplied = torch.stack((positions, torch.zeros_like(positions)))
    others = torch.zeros_like(multiplied)
    for key in keys:
        products = multiplied.mul_(factors).roll(1, dims=0)
        high_words = products.view(torch.int32)[:, 1::2].long()
        multiplied = high_words.bitwise_xor_(others).bitwise_xor_(key).bitwise_and_(_LOW_WORD)
        others = products
    first = multiplied[0]
    return torch.minimum(first, first ^ _LOW_WORD).float().clamp_(min=1).mul_(_UNIFORM_STEP)


@functools.cache
def _philox_constants(device: torch.device) -> tuple[Tensor, Tensor]:
    key_steps = [[[n * 0x9E3779B9], [n * 0xBB67AE85]] for n in range(_PHILOX_ROUNDS)]
    factors = [[0xD2511F53], [0xCD9E8D57]]
    return torch.tensor(factors, device=device), torch.tensor(key_steps, device=device)


def _hash(
    seeds: Tensor, positions: Tensor, vocab_size: int, domain: int = 0
) -> tuple[Tensor, Tensor]:
    """The high and low 16 bits of MurmurHash3 of (seed, position, token id)."""
    # Reading int64 as pairs of int32 gives the seed's low and high words, then the position's.
    words = _scramble(torch.stack((seeds, positions.long()), dim=1).view(torch.int32))
    state = _advance(_rotate_left(words[:, 0] ^ _as_int32(domain), 13))
    state = _advance(_rotate_left(words[:, 1] ^ state, 13))
    state = _advance(_rotate_left(words[:, 2] ^ state, 13))

    # Rotation distributes over XOR, so it is done before rows and tokens are crossed.
    tokens = rotated_tokens(vocab_size, seeds.device)
    state = _advance(_rotate_left(state, 13).unsqueeze(1) ^ tokens)

    state ^= _HASHED_BYTES
    state ^= _shift_right(state, 16)
    state *= _as_int32(0x85EBCA6B)
    state ^= _shift_right(state, 13)
    state *= _as_int32(0xC2B2AE35)
    # The hash ends by XORing the high half into the low one.
    high = _shift_right(state, 16)
    return high, state.bitwise_xor_(high).bitwise_and_(0xFFFF)


@functools.cache
def rotated_tokens(vocab_size: int, device: torch.device) -> Tensor:
    """What each token id adds to a hash."""
    words: np.ndarray = np.arange(vocab_size, dtype=np.uint32)
    for factor, places in zip(_SCRAMBLE_FACTORS, (15, 13), strict=True):
        words = words * np.uint32(factor)
        words = (words << places) | (words >> (32 - places))
    return torch.from_numpy(words.view(np.int32)).to(device)


def _scramble(words: Tensor) -> Tensor:
    first, second = map(_as_int32, _SCRAMBLE_FACTORS)
    return _rotate_left(words * first, 15).mul_(second)


def _advance(state: Tensor) -> Tensor:
    return state.mul_(5).add_(_increment(state.device))


@functools.cache
def _increment(device: torch.device) -> Tensor:
    """A tensor, since CANN may round a scalar above 2**24 before it adds it."""
    return torch.tensor([_as_int32(0xE6546B64)], dtype=torch.int32, device=device)


def _rotate_left(words: Tensor, places: int) -> Tensor:
    return _shift_right(words, 32 - places).bitwise_or_(words * (1 << places))


def _shift_right(words: Tensor, places: int) -> Tensor:
    """Shift in zeros. With 8 or more low bits cleared, a word converts to fp32 exactly."""
    shifted = (words & -(1 << places)).float().mul_(2.0**-places).int()
    return shifted.bitwise_and_((1 << (32 - places)) - 1)


def _join(high: Tensor, low: Tensor) -> Tensor:
    return high.long().mul_(2**16).add_(low)


def _as_int32(value: int) -> int:
    return value - 2**32 if value >= 2**31 else value
