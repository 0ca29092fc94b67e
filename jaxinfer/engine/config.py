"""What is fixed for the life of an engine, and what it counts."""

import collections
import dataclasses
import functools

from jaxinfer.cache.specs import GroupSpec
from jaxinfer.cache.tiles import TILE_WIDTH
from jaxinfer.decoding.config import Plugins, StepConfig

MAX_STEPS = 64  # of decoding, in one plan
NARROW_TILE_WIDTH = 16
ACCELERATOR_PASSES = 4  # a round trip to the host costs about a sixth of one


@dataclasses.dataclass(frozen=True)
class EngineConfig(StepConfig):
    plugins: Plugins
    caching: bool
    snapshot_interval: int
    max_snapshots: int  # beyond the layout's, they lie in the slots of rows that are not running
    weight_bytes: int  # on one device
    max_pass: int | None = None  # the tokens that the experts' dispatch capacity allows

    @functools.cached_property
    def lookahead(self) -> dict[str, int]:
        """By group, the positions that the drafter writes past a step's own."""
        return {} if self.plugins.drafter is None else self.plugins.drafter._lookahead(self.num_drafts)

    def growth(self, steps: int) -> int:
        """The most positions that so many steps write to."""
        return steps * (self.num_drafts + 1) + max(self.lookahead.values(), default=0)

    @functools.cached_property
    def lead(self) -> int:
        """How far a prompt's prefill may get ahead of its results. That limits only a window with a small pool."""
        layout, leads = self.layout, [self.layout.max_model_len]
        for spec in layout.group_names:
            if spec.block_tokens and (room := layout.pool_size(spec) * spec.block_tokens) < layout.max_model_len:
                leads += [2 * self.budget, room - spec.most_held(layout.max_model_len, 0, self.growth(1))]
        return min(leads)

    def most_blocks(self, spec: GroupSpec, steps: int) -> int:
        """The most blocks of this group that a row holds at once, during its prefill and so many steps."""
        return spec.blocks_for(spec.most_held(self.layout.max_model_len, 0, self.lead + self.growth(steps)))

    @functools.cached_property
    def tile_width(self) -> int:
        """A CPU pays in full for padding, and a scored choice is a token or two. A recurrence needs wide tiles."""
        is_narrow = self.on_cpu and all(spec.block_tokens for spec in self.layout.group_names)
        return min(NARROW_TILE_WIDTH if is_narrow else TILE_WIDTH, self.budget)

    @property
    def on_cpu(self) -> bool:
        return self.layout.options.platform == "cpu"

    @property
    def max_prefill(self) -> int:
        """The tokens of one plan, in passes of at most `budget`."""
        return self.budget * (1 if self.on_cpu else ACCELERATOR_PASSES)

    @property
    def mixes(self) -> bool:
        """Whether prefill and decoding may share a pass. On a CPU the padding would cost what that saves."""
        return not self.on_cpu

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
