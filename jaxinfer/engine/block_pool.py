"""The host's record of who holds each block of a pool. A program borrows some rows of it, and allocates in them."""

import dataclasses
from typing import Any

import numpy as np

from jaxinfer.cache.allocator import NO_BLOCK, Blocks
from jaxinfer.cache.groups import CacheLayout
from jaxinfer.cache.specs import GroupSpec


@dataclasses.dataclass(frozen=True)
class PoolUse:
    """Counts of blocks. The last three add up to the first."""

    total: int
    in_use: int  # by running requests
    cached: int  # by the prefix cache alone, which gives them up on demand
    free: int


class BlockPool:
    def __init__(self, spec: GroupSpec, layout: CacheLayout) -> None:
        self.spec = spec
        rows = layout.num_seqs + 1  # the last stays empty, and pads a batch
        self.table = np.full((rows, spec.blocks_for(layout.max_model_len)), NO_BLOCK, np.int32)
        self.num_held = np.zeros(rows, np.int32)
        self.holders = np.zeros(layout.pool_size(spec), np.int32)  # rows that list the block
        self.pins = np.zeros_like(self.holders)  # entries of the prefix index that keep it
        self.copies: list[tuple[int, int]] = []  # source and target, to be made in order before the next program

    @property
    def num_free(self) -> int:
        return len(self.holders) - int(np.count_nonzero(self.holders | self.pins))

    @property
    def num_available(self) -> int:
        """Free, or free once the prefix cache has let go."""
        return len(self.holders) - int(np.count_nonzero(self.holders))

    @property
    def use(self) -> PoolUse:
        total, available, free = len(self.holders), self.num_available, self.num_free
        return PoolUse(total, total - available, available - free, free)

    def held(self, row: int) -> list[int]:
        return self.table[row, : self.num_held[row]].tolist()

    def missing(self, row: int, length: int) -> int:
        return max(0, self.spec.blocks_for(length) - int(self.num_held[row]))

    def append(self, row: int, blocks: list[int]) -> None:
        held = self.num_held[row]
        self.table[row, held : held + len(blocks)] = blocks
        self.num_held[row] += len(blocks)
        self.holders[blocks] += 1

    def exchange(self, row: int, column: int, block: int) -> None:
        self.holders[self.table[row, column]] -= 1
        self.holders[block] += 1
        self.table[row, column] = block

    def release(self, row: int) -> None:
        held = self.table[row, : self.num_held[row]]
        self.holders[held] -= 1
        held[:], self.num_held[row] = NO_BLOCK, 0

    def copy_of(self, source: int) -> int:
        """A free block that will hold what `source` holds now. The caller must hold or pin it."""
        target = int(self._free_blocks()[0])
        self.copies.append((source, target))
        return target

    def lend(self, rows: np.ndarray) -> Blocks:
        free, stack = self._free_blocks(), np.zeros_like(self.holders)
        stack[: len(free)] = free[::-1]
        fields: Any = (self.table[rows], self.num_held[rows], np.int32(len(free)), self.holders + self.pins, stack)
        return Blocks(*fields)

    def take_back(self, rows: np.ndarray, table: np.ndarray, num_held: np.ndarray) -> None:
        """Records what the device's allocator granted."""
        for index in np.flatnonzero(num_held > self.num_held[rows]):
            self.append(rows[index], table[index, self.num_held[rows[index]] : num_held[index]].tolist())

    def _free_blocks(self) -> np.ndarray:
        return np.flatnonzero((self.holders | self.pins) == 0)


BlockPools = dict[str, BlockPool]  # by group name


def new_pools(layout: CacheLayout) -> BlockPools:
    return {name: BlockPool(spec, layout) for spec, name in layout.group_names.items()}
