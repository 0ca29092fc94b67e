"""What a model was read from, kept so that it can be saved, and can chat, even when that is gone."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.extend.core import get_opaque_trace_state


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Origin:
    """All origins are equal, so that checkpoints of one architecture share a tree structure and their compilations.

    So a jitted function gives each model that it returns the origin of the first that it was called with. It does that
    only after comparing the two. An origin therefore notes what it was compared with, and a model that enters a trace
    gets a child of its origin, which may stand for any of those.
    """

    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # config.json, with its defaults spelled out
    generation_config: str | None = None  # the text of that file
    tokenizer: Mapping[str, str] = dataclasses.field(default_factory=dict)  # the text of its files, by path
    fingerprint: np.ndarray | None = None  # a few rows of the embedding, as it was loaded
    name: str | None = None  # the Hub id or the whole path, by which an adapter names its model
    revision: str | None = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Origin):
            return NotImplemented
        self._links.note(other, self)
        other._links.note(self, other)
        return True

    def __hash__(self) -> int:
        return 0

    def __deepcopy__(self, memo: Any) -> "Origin":
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickle needs the others only if it may stand for one of them."""
        others = _Links(compared={each._digest: each for each in self.candidates()[1:]})
        return vars(self) | {"_links": _Links(parent=others)}

    def in_this_trace(self) -> "Origin":
        trace = get_opaque_trace_state()
        return self if self._links.trace == trace else self._copy(_links=_Links(self._links, trace))

    def candidates(self) -> list["Origin"]:
        """The origins that the model may really have, with this one first."""
        found, links = {}, self._links.parent
        while links is not None:
            found.update(links.compared)
            links = links.parent
        return [self, *(each for digest, each in found.items() if digest != self._digest)]

    def edited(self) -> "Origin":
        """For a model whose weights are no longer those that the name leads to."""
        return self if self.name is None else self._copy(name=None, revision=None, _digest=self._digest + b"edited")

    def _copy(self, **changes: Any) -> "Origin":
        copy = Origin()
        vars(copy).update(vars(self) | {"_digest": self._digest} | changes)
        return copy

    @functools.cached_property
    def _digest(self) -> bytes:
        rows = None if self.fingerprint is None else self.fingerprint.tobytes()
        contents = self.config, self.generation_config, self.tokenizer, rows, self.name, self.revision
        return hashlib.sha256(repr(contents).encode()).digest()

    @functools.cached_property
    def _links(self) -> "_Links":
        return _Links()


@dataclasses.dataclass(eq=False)
class _Links:
    parent: "_Links | None" = None
    trace: Any = None  # the one in which the origin was made
    compared: dict[bytes, Origin] = dataclasses.field(default_factory=dict)  # by digest; these have no links

    def note(self, other: Origin, own: Origin) -> None:
        for each in other.candidates():
            if each._digest not in self.compared:
                tokenizer = own.tokenizer if each.tokenizer == own.tokenizer else each.tokenizer  # megabytes
                self.compared[each._digest] = each._copy(tokenizer=tokenizer, _links=_Links())
