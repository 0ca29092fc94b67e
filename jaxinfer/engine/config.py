"""What is fixed for the life of an engine, and what it counts."""

import collections
import dataclasses
import functools

from jaxinfer.cache.tiles import TILE_WIDTH
from jaxinfer.decoding.config import Plugins, StepConfig


@dataclasses.dataclass(frozen=True)
class EngineConfig(StepConfig):
    plugins: Plugins
    caching: bool
    snapshot_interval: int

    @functools.cached_property
    def lookahead(self) -> dict[str, int]:
        """By group, the positions that the drafter writes past a step's own."""
        return {} if self.plugins.drafter is None else self.plugins.drafter._lookahead(self.num_drafts)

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
    drafted: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)  # by draft position
    accepted: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
