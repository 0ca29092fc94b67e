"""Who holds the blocks of a group, copied to the host for a picture."""

from typing import NamedTuple

import jax
import numpy as np

from jaxinfer.cache.groups import Cache
from jaxinfer.cache.specs import GroupSpec


class Owner(NamedTuple):
    name: str
    length: int  # tokens cached
    blocks: list[int]  # by column; NO_BLOCK before the live range


class Occupancy(NamedTuple):
    name: str
    spec: GroupSpec
    owners: list[Owner]
    pinned: np.ndarray  # [blocks]: whether the prefix cache keeps it


def cache_occupancy(cache: Cache) -> list[Occupancy]:
    found = []
    for name, group in cache.groups.items():
        lengths, blocks = jax.device_get((cache.lengths, group.blocks))
        owners = [
            Owner(f"sequence {seq}", length, blocks.table[seq, : blocks.num_held[seq]].tolist())
            for seq, length in enumerate(lengths.tolist())
        ]
        found.append(Occupancy(name, group.spec, owners, np.zeros(len(blocks.ref_counts), bool)))
    return found
