"""vLLM's random numbers, which are functions of a seed and a position, with no generator state.

Both generators are defined on uint32, which NPUs lack. Products, sums and XORs have the same bits
in wrapping signed integers, so only right shifts need care.
"""

import torch
from torch import Tensor

_SECOND_HASH_DOMAIN = 0x9E3779B9
_HASHED_BYTES = 16
_PHILOX_ROUNDS = 10
_LOW_WORD = 0xFFFFFFFF
# Just below 2**-31, so that the largest draw stays below 1 in fp32.
_UNIFORM_STEP = 4.6566127342e-10


def gumbel_noise(seeds: Tensor, positions: Tensor, vocab_size: int, use_fp64: bool) -> Tensor:
    """[rows, vocab_size] finite noise. In fp32, at most three tensors of that size are alive."""
    if use_fp64:
        low = _hash(seeds, positions, vocab_size).long() & _LOW_WORD
        high = _hash(seeds, positions, vocab_size, _SECOND_HASH_DOMAIN).long() & _LOW_WORD
        uniform = ((high << 21) | (low >> 11)).double().add_(0.5).mul_(2.0**-53)
        return uniform.clamp_(max=1 - 2.0**-53).log_().neg_().log_().neg_()

    bits = _hash(seeds, positions, vocab_size)
    # Each half converts exactly. The winners come from near zero, where fp32 keeps all 32 bits.
    high = _shift_right(bits, 16).float()
    uniform = bits.bitwise_and_(0xFFFF).float().add_(0.5).add_(high, alpha=2**16)
    return uniform.mul_(-(2.0**-32)).clamp_(min=2.0**-24 - 1).log1p_().neg_().log_().neg_()


def acceptance_noise(seeds: Tensor, positions: Tensor) -> Tensor:
    """One number in (0, 1) for each row: the first word of Philox4x32, as in `triton.rand`."""
    rounds = torch.arange(_PHILOX_ROUNDS, device=seeds.device).unsqueeze(1)
    low_keys, high_keys = seeds + rounds * 0x9E3779B9, (seeds >> 32) + rounds * 0xBB67AE85
    # The counter's words are a, b, c and d. Only a and c are multiplied, so the high halves of
    # the others may hold anything.
    a = positions.long()
    b = c = d = torch.zeros_like(a)
    for low_key, high_key in zip(low_keys, high_keys, strict=True):
        from_a, from_c = a * 0xD2511F53, c * 0xCD9E8D57
        a = ((from_c >> 32) ^ b ^ low_key) & _LOW_WORD
        c = ((from_a >> 32) ^ d ^ high_key) & _LOW_WORD
        b, d = from_c, from_a
    return torch.minimum(a, _LOW_WORD - a).float().clamp_(min=1).mul_(_UNIFORM_STEP)


def _hash(seeds: Tensor, positions: Tensor, vocab_size: int, domain: int = 0) -> Tensor:
    """MurmurHash3 of (seed, position, token id)."""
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
    return _shift_right(words, 32 - places).bitwise_or_(words * (1 << places))


def _shift_right(words: Tensor, places: int) -> Tensor:
    """Shift in zeros, where int32 would copy the sign."""
    # torch_npu would copy a scalar shift from the host, which a draft's graph cannot replay.
    return (words >> words.new_full((), places)).bitwise_and_((1 << (32 - places)) - 1)


def _as_int32(value: int) -> int:
    return value - 2**32 if value >= 2**31 else value
