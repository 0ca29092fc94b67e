"""The record of which back end runs each hot op."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxinfer.core import display
from kernels_pallas.backend import Choice

KernelRequest = str | Mapping[str, str]
KernelSelectors = dict[str, Callable[[str, Any], Choice]]  # by op, from a request and a device


@dataclasses.dataclass(frozen=True, repr=False)
class KernelReport(Mapping[str, Choice]):
    """`report["paged_attention"]` has a `.backend`, such as "plain" or "mosaic_gpu", and a `.reason`."""

    choices: tuple[Choice, ...]

    def __getitem__(self, op: str) -> Choice:
        return {choice.op: choice for choice in self.choices}[op]

    def __iter__(self) -> Iterator[str]:
        return (choice.op for choice in self.choices)

    def __len__(self) -> int:
        return len(self.choices)

    def __repr__(self) -> str:
        return "\n".join(map(str, self.choices))

    def _repr_html_(self) -> str:
        return display.card("Kernels", {}, kernel_table(self))


def kernel_table(report: KernelReport) -> display.Table:
    return display.Table(["op", "back end", "reason"], map(dataclasses.astuple, report.choices), len(report))
