"""Qwen4's hash from n-grams of tokens to the rows of a table.

It is the XOR of each token's product with a 64-bit multiplier, modulo a prime for each head. JAX has no 64-bit
integers unless jax_enable_x64 is on, so a product is kept as two 32-bit words.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

MAX_ROWS = 2**31 - 1  # of a table, so that a row's number fits 32 bits with a sign


@dataclasses.dataclass(frozen=True)
class NgramHash:
    multipliers: tuple[int, ...]  # of a token, of the one before it, and so on
    primes: tuple[int, ...]  # each head's rows. The heads of 2-grams come first, then as many of 3-grams, and so on

    @property
    def offsets(self) -> tuple[int, ...]:
        """Each head's first row."""
        return tuple(itertools.accumulate(self.primes[:-1], initial=0))

    def __call__(self, tokens: Int[Array, "... n"]) -> Int[Array, "... heads"]:
        """`tokens` has the latest first."""
        words = [_multiply(tokens[..., back].astype(jnp.uint32), each) for back, each in enumerate(self.multipliers)]
        per_size = len(self.primes) // (len(words) - 1)
        high, low = (
            jnp.stack(list(itertools.accumulate(each, jnp.bitwise_xor))[1:], axis=-1).repeat(per_size, axis=-1)
            for each in zip(*words, strict=True)
        )
        return _remainder(high, low, self.primes).astype(jnp.int32) + np.asarray(self.offsets, np.int32)


def draw_multipliers(seed: int, count: int, vocab_size: int) -> tuple[int, ...]:
    """From the generator SplitMix64. They are odd, and no token's product with one reaches 2**63."""
    bound, drawn = max(1, (2**63 - 1) // vocab_size // 2), []
    for step in range(2, count + 2):
        bits = (seed + step * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = (bits ^ bits >> shift) * factor % 2**64
        drawn.append(bits % bound * 2 + 1)
    return tuple(drawn)


def primes_from(start: int) -> Iterator[int]:
    numbers = itertools.count(max(start, 2))
    return (number for number in numbers if (number % np.arange(2, math.isqrt(number) + 1)).all())


def _multiply(x: jax.Array, factor: int) -> tuple[jax.Array, jax.Array]:
    """The high and the low word of the product. Products of 16-bit halves give what the low word carries."""
    high, low = divmod(factor, 2**32)
    (x1, x0), (f1, f0) = (x >> 16, x & 0xFFFF), map(np.uint32, divmod(low, 2**16))
    middle = x1 * f0 + (x0 * f0 >> 16)
    carry = x1 * f1 + (middle >> 16) + ((x0 * f1 + (middle & 0xFFFF)) >> 16)
    return x * np.uint32(high) + carry, x * np.uint32(low)


def _remainder(high: jax.Array, low: jax.Array, primes: tuple[int, ...]) -> jax.Array:
    """Long division, which brings down as many bits at a time as fit beside a remainder."""
    divisors, room = np.asarray(primes, np.uint32), 32 - max(primes).bit_length()
    rest = high % divisors
    for done in range(0, 32, room):
        bits = min(room, 32 - done)
        rest = (rest << bits | low << done >> (32 - bits)) % divisors
    return rest
