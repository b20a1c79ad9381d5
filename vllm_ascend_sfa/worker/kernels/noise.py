"""vLLM's Gumbel noise: a MurmurHash3 of (seed, position, token id), with no generator state.

The hash is defined on uint32, which NPUs lack. Products, sums and XORs have the same bits in
wrapping int32, so only right shifts need care.
"""

import torch
from torch import Tensor

_SECOND_HASH_DOMAIN = 0x9E3779B9
_HASHED_BYTES = 16


def gumbel_noise(seeds: Tensor, positions: Tensor, vocab_size: int, use_fp64: bool) -> Tensor:
    """[rows, vocab_size] finite noise. In fp32, at most three tensors of that size are alive."""
    if use_fp64:
        low = _hash(seeds, positions, vocab_size).long() & 0xFFFFFFFF
        high = _hash(seeds, positions, vocab_size, _SECOND_HASH_DOMAIN).long() & 0xFFFFFFFF
        uniform = ((high << 21) | (low >> 11)).double().add_(0.5).mul_(2.0**-53)
        return uniform.clamp_(max=1 - 2.0**-53).log_().neg_().log_().neg_()

    bits = _hash(seeds, positions, vocab_size)
    # Each half converts exactly. The winners come from near zero, where fp32 keeps all 32 bits.
    high = _shift_right(bits, 16).float()
    uniform = bits.bitwise_and_(0xFFFF).float().add_(0.5).add_(high, alpha=2**16)
    return uniform.mul_(-(2.0**-32)).clamp_(min=2.0**-24 - 1).log1p_().neg_().log_().neg_()


def _hash(seeds: Tensor, positions: Tensor, vocab_size: int, domain: int = 0) -> Tensor:
    # Reading int64 as pairs of int32 gives the seed's low and high words, then the position's.
    words = _scramble(torch.stack((seeds, positions.long()), dim=1).view(torch.int32))
    state = _advance(_rotate_left(words[:, 0] ^ _as_int32(domain), 13))
    state = _advance(_rotate_left(words[:, 1] ^ state, 13))
    state = _advance(_rotate_left(words[:, 2] ^ state, 13))

    # Rotation distributes over XOR, so it is done before rows and tokens are crossed.
    tokens = _scramble(torch.arange(vocab_size, dtype=torch.int32, device=seeds.device))
    state = _advance(_rotate_left(state, 13).unsqueeze(1) ^ _rotate_left(tokens, 13))

    state ^= _HASHED_BYTES
    state ^= _shift_right(state, 16)
    state *= _as_int32(0x85EBCA6B)
    state ^= _shift_right(state, 13)
    state *= _as_int32(0xC2B2AE35)
    state ^= _shift_right(state, 16)
    return state


def _scramble(words: Tensor) -> Tensor:
    return _rotate_left(words * _as_int32(0xCC9E2D51), 15).mul_(0x1B873593)


def _advance(state: Tensor) -> Tensor:
    return state.mul_(5).add_(_as_int32(0xE6546B64))


def _rotate_left(words: Tensor, places: int) -> Tensor:
    return _shift_right(words, 32 - places).bitwise_or_(words << places)


def _shift_right(words: Tensor, places: int) -> Tensor:
    """Shift in zeros, where int32 would copy the sign."""
    return (words >> places).bitwise_and_((1 << (32 - places)) - 1)


def _as_int32(value: int) -> int:
    return value - 2**32 if value >= 2**31 else value
