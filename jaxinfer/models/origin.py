"""What a model was read from, kept so that it can be saved, and can chat, even when that is gone."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Origin:
    """All origins are equal, so that checkpoints of one architecture share a tree structure and their compilations.

    So a jitted function gives each model that it returns the origin of the first that it was called with. It does that
    only after comparing the two, which is where an origin learns what others it may come to stand for.
    """

    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # config.json, with its defaults spelled out
    fp8_block: tuple[int, int] | None = None
    generation_config: str | None = None  # the text of that file
    tokenizer: Mapping[str, str] = dataclasses.field(default_factory=dict)  # the text of its files, by path
    fingerprint: np.ndarray | None = None  # a few rows of the embedding, as it was loaded
    traced: bool = False  # whether the model has been through a transformation such as `jit`
    compared: dict[int, "Origin"] = dataclasses.field(default_factory=dict)  # shared with its traced copies

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Origin):
            return NotImplemented
        self.compared.setdefault(id(other.compared), other)
        other.compared.setdefault(id(self.compared), self)
        return True

    def __hash__(self) -> int:
        return 0

    def __getstate__(self) -> dict[str, Any]:
        """A copy needs the others only if it may stand for one of them."""
        return vars(self) | {"compared": dict(enumerate(self.candidates()[1:]))}

    def candidates(self) -> list["Origin"]:
        """The origins that the model may really have, with this one first."""
        found, seen = [self], {id(self.compared)}
        for origin in found if self.traced else ():
            for other in list(origin.compared.values()):
                if id(other.compared) not in seen:
                    seen.add(id(other.compared))
                    found.append(other)
        return found
