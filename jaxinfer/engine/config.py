"""What is fixed for the life of an engine, and what it counts."""

import dataclasses

import numpy as np

from jaxinfer.cache.groups import CacheLayout
from jaxinfer.cache.tiles import TILE_WIDTH
from jaxinfer.core.kernel_report import KernelReport
from jaxinfer.speculation.drafter import Drafter


@dataclasses.dataclass(frozen=True, eq=False)
class EngineConfig:
    layout: CacheLayout
    kernels: KernelReport
    budget: int  # tokens prefilled in a step
    drafter: Drafter | None
    num_drafts: int
    lookahead: int  # positions that the drafter writes past a step's own
    caching: bool
    snapshot_interval: int

    @property
    def tile_width(self) -> int:
        return min(TILE_WIDTH, self.budget)

    @property
    def on_cpu(self) -> bool:
        return self.layout.options.platform == "cpu"

    def tiles_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.tile_width)


@dataclasses.dataclass
class Counters:
    drafted: np.ndarray  # by draft position
    accepted: np.ndarray
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
