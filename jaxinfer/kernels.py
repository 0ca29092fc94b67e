"""The record of which back end runs each hot op."""

import dataclasses
from collections.abc import Iterator, Mapping

from kernels_pallas.backend import Choice

KernelRequest = str | Mapping[str, str]


@dataclasses.dataclass(frozen=True, repr=False)
class KernelReport:
    """`report["paged_attention"]` has a `.backend` ("plain", "mosaic_gpu" or "interpret") and a `.reason`."""

    choices: tuple[Choice, ...]

    def __getitem__(self, op: str) -> Choice:
        return {choice.op: choice for choice in self.choices}[op]

    def __iter__(self) -> Iterator[Choice]:
        return iter(self.choices)

    def __repr__(self) -> str:
        return "\n".join(map(str, self.choices))
