"""Data parallelism: each dp rank has the whole model, and takes some of a batch's rows.

Ranks exchange nothing until they are done. The devices that exchange experts' tokens are all of one rank.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxinfer.parallel.rules import Split

DP = "dp"


def split_rows(mesh: Mesh | None, count: int) -> Split:
    """The split of `count` rows over the dp ranks, with as many more rows as make them divide."""
    ways = 1 if mesh is None else mesh.shape.get(DP, 1)
    return Split("rows", count + -count % ways, (DP,) * (ways > 1), ways)


def own_rows(rows: Split, tree: Any) -> Any:
    """The last row stands in for those that are added, so they hold nothing invalid."""

    def own(array: jax.Array) -> jax.Array:
        return rows.own(jnp.pad(array, [(0, rows.count - len(array))] + [(0, 0)] * (array.ndim - 1), "edge"), axis=0)

    return jax.tree.map(own, tree) if rows.axes else tree


def all_rows(rows: Split, tree: Any, count: int) -> Any:
    """The first `count` of all the ranks' rows."""

    def gather(array: jax.Array) -> jax.Array:
        return rows.gather(array, axis=0)[:count] if array.size else jnp.zeros((count, *array.shape[1:]), array.dtype)

    return jax.tree.map(gather, tree) if rows.axes else tree
