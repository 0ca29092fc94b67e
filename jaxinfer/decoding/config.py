"""What both drivers give the step: its static sizes, and what plugs into it."""

import dataclasses
from typing import NamedTuple

from jaxinfer.cache.groups import CacheLayout
from jaxinfer.core.kernel_report import KernelReport
from jaxinfer.models.decoder import Model
from jaxinfer.models.hooks import Hooks
from jaxinfer.models.layers.context import StepContext
from jaxinfer.sampling.automata import Automata
from jaxinfer.sampling.processors import LogitsProcessor
from jaxinfer.speculation.drafter import Drafter


@dataclasses.dataclass(frozen=True)
class StepConfig:
    layout: CacheLayout
    kernels: KernelReport
    budget: int  # tokens prefilled in a pass
    num_drafts: int


class Plugins(NamedTuple):
    """They are pytrees, so other weights or tables compile nothing."""

    drafter: Drafter | None = None
    processors: tuple[LogitsProcessor, ...] = ()
    hooks: Hooks | None = None
    automata: Automata | None = None

    def context(self, model: Model, kernels: KernelReport) -> StepContext:
        return StepContext(model.dtype, kernels, hooks=self.hooks)
