"""What one layer sees of the cache during a step."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from jaxinfer.cache.allocator import NO_BLOCK
from jaxinfer.cache.groups import Cache, Pool
from jaxinfer.cache.specs import GroupSpec
from jaxinfer.cache.tiles import Tiles


@struct.dataclass
class LayerCache:
    pool: Pool
    table: Int[Array, "tiles columns"]  # the blocks of each tile's sequence; none for an empty tile
    spec: GroupSpec = struct.field(pytree_node=False)
    pending: Any = None  # what a layer has yet to store: its tentative tiles, or its journal

    def updated(self, **arrays: jax.Array) -> "LayerCache":
        return dataclasses.replace(self, pool=self.pool | arrays)

    def cut_to(self, tiles: Tiles) -> "LayerCache":
        return dataclasses.replace(self, table=jnp.where(tiles.count[:, None] > 0, self.table, NO_BLOCK))


def layer_caches(cache: Cache, layers: Sequence[int], tiles: Tiles) -> list[Any]:
    """A LayerCache for each, or None for one with no mixer."""
    views: dict[int, LayerCache] = {}
    for group in cache.groups.values():
        table = jnp.where(tiles.count[:, None] > 0, group.blocks.table[tiles.seq], NO_BLOCK)
        views |= {layer: LayerCache(pool, table, group.spec) for layer, pool in group.pools.items()}
    return [views.get(layer) for layer in layers]


def with_pools_of(cache: Cache, layers: Sequence[int], views: Sequence[LayerCache]) -> Cache:
    pools = {layer: view.pool for layer, view in zip(layers, views, strict=True) if view}
    groups = {
        name: dataclasses.replace(group, pools={layer: pools.get(layer, pool) for layer, pool in group.pools.items()})
        for name, group in cache.groups.items()
    }
    return dataclasses.replace(cache, groups=groups)
