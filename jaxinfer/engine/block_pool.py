"""The host's record of who holds each block of a cache group. The engine's programs only read its table."""

import dataclasses
from typing import Any

import numpy as np

from jaxinfer.cache.allocator import NO_BLOCK, BlockTable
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
        self.num_held = np.zeros(rows, np.int32)  # the end of each row's live range
        self.holders = np.zeros(layout.pool_size(spec), np.int32)  # rows that list the block
        self.pins = np.zeros_like(self.holders)  # entries of the prefix cache that keep it
        self.copies: list[tuple[int, int]] = []  # source and target, to be made in order before the next program

    @property
    def blocks(self) -> BlockTable:
        """Its arrays, which go on changing."""
        fields: Any = self.table, self.num_held, np.int32(0)
        return BlockTable(*fields)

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

    def num_own(self, row: int) -> int:
        """Of the row's blocks, those that no other row holds."""
        blocks = self.table[row, : self.num_held[row]]
        return int(np.count_nonzero(self.holders[blocks[blocks != NO_BLOCK]] == 1))

    def missing(self, lengths: dict[int, int]) -> int:
        """The blocks that these rows lack, to reach these lengths."""
        return int(self._lacks(lengths).sum())

    def append(self, row: int, blocks: Any, *, dead: int = 0) -> None:
        """After so many `dead` columns, which stay empty."""
        start = self.num_held[row] + dead
        self.table[row, start : start + len(blocks)] = blocks
        self.num_held[row] = start + len(blocks)
        self.holders[blocks] += 1

    def grow(self, lengths: dict[int, int]) -> None:
        """Gives each of these rows free blocks up to its length."""
        free = self._free_blocks()
        for row, count in zip(lengths, self._lacks(lengths).tolist(), strict=True):
            if count:
                assert count <= len(free), "The scheduler promised more blocks than there are."
                self.append(row, free[:count])
                free = free[count:]

    def shrink(self, row: int, first: int, stop: int) -> None:
        """Releases the row's blocks outside these columns."""
        for start, end in ((0, first), (stop, self.num_held[row])):
            if start < end:
                blocks = self.table[row, start:end]
                self.holders[blocks[blocks != NO_BLOCK]] -= 1
                blocks[:] = NO_BLOCK
        self.num_held[row] = min(stop, self.num_held[row])

    def exchange(self, row: int, column: int, block: int) -> None:
        self.holders[self.table[row, column]] -= 1
        self.holders[block] += 1
        self.table[row, column] = block

    def copy_of(self, source: int) -> int:
        """A free block that will hold what `source` holds now. The caller must hold or pin it."""
        target = int(self._free_blocks()[0])
        self.copies.append((source, target))
        return target

    def take_copies(self) -> list[tuple[int, int]]:
        copies, self.copies = self.copies, []
        return copies

    def _lacks(self, lengths: dict[int, int]) -> np.ndarray:
        wanted: Any = np.fromiter(lengths.values(), np.int64)
        return np.maximum(0, self.spec.blocks_for(wanted) - self.num_held[list(lengths)])

    def _free_blocks(self) -> np.ndarray:
        return np.flatnonzero((self.holders | self.pins) == 0)


BlockPools = dict[str, BlockPool]  # by group name
