"""A pytree of small arrays as one array, to cross between the host and the device.

Each crossing has a fixed cost, and lets another thread take Python's lock for milliseconds.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int


@struct.dataclass
class Bundle:
    """Its leaves have 32 or 64 bits, or are booleans. They are NumPy's or, within a program, JAX's."""

    words: Int[Array, " words"]
    structure: Any = struct.field(pytree_node=False)
    types: tuple[tuple[tuple[int, ...], np.dtype], ...] = struct.field(pytree_node=False)

    @staticmethod
    def of(tree: Any, xp: Any = np) -> "Bundle":
        leaves, structure = jax.tree.flatten(tree)
        flat = [leaf.ravel().astype(np.int32) if leaf.dtype == bool else leaf.ravel().view(np.int32) for leaf in leaves]
        words = xp.concatenate([xp.zeros(1, np.int32), *flat])  # never empty, which shard_map cannot take
        return Bundle(words, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))

    def open(self) -> Any:
        leaves, end = [], 1
        for shape, dtype in self.types:
            words = self.words[end : (end := end + math.prod(shape) * max(1, dtype.itemsize // 4))]
            leaves.append((words != 0 if dtype == jnp.bool else words.view(dtype)).reshape(shape))
        return jax.tree.unflatten(self.structure, leaves)
