"""Rotary position embedding, and the ways that models stretch it."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kernels_pallas.paged_attention import Turn


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Turns dimension i with i + len(frequencies), and leaves the rest of a head alone."""

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)  # radians per position
    gain: float = 1.0

    def __call__(
        self, x: Float[Array, "*tokens heads dim"], positions: Int[Array, "*tokens"]
    ) -> Float[Array, "*tokens heads dim"]:
        if not (half := len(self.frequencies)):
            return x
        cos, sin = self.turn(positions[..., None])
        first, second, rest = jnp.split(x.astype(jnp.float32), [half, 2 * half], axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(x.dtype)

    def turn(self, positions: Int[Array, "*tokens"]) -> Turn:
        angles = positions[..., None].astype(jnp.float32) * np.asarray(self.frequencies, np.float32)
        return Turn(jnp.cos(angles) * self.gain, jnp.sin(angles) * self.gain)


def base_frequencies(theta: float, dim: int) -> np.ndarray:
    return theta ** -(np.arange(0, dim, 2) / dim)


def stretch(frequencies: np.ndarray, factor: float, share: np.ndarray | float) -> np.ndarray:
    """Slows each frequency by `factor` where `share` is 1, keeps it where it is 0, and blends between."""
    share = np.clip(share, 0, 1)
    return frequencies * (1 - share + share / factor)


def llama3_share(frequencies: np.ndarray, trained_length: int, low: float, high: float) -> np.ndarray:
    """Pairs that turned fewer than `low` times over the trained length are slowed, and more than `high`, kept."""
    turns = frequencies * trained_length / (2 * math.pi)
    return (high - turns) / (high - low)


def yarn_share(theta: float, dim: int, trained_length: int, slow: float, fast: float, truncate: bool) -> np.ndarray:
    """Like `llama3_share`, but linear in the index of the pair rather than in its turns."""
    first, last = (dim / 2 * math.log(trained_length / (2 * math.pi * turns), theta) for turns in (fast, slow))
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return (np.arange(dim // 2) - first) / ((last - first) or 1e-3)


def yarn_gain(factor: float, weight: float) -> float:
    """What YaRN multiplies queries and keys by when the context is stretched by `factor`. Configs call it mscale."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))
