"""Finds a weight's tensors by its role, such as "attention.query", in a family's table of names."""

import dataclasses
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any

from jaxinfer.models.weights import WeightSpec, concatenate, stacked, tensor, transposed
from jaxinfer.parallel.rules import MeshShape
from kernels_pallas.quantized.weight import Scheme

Names = Mapping[str, str]
"""By role. Roles with the same name lie side by side in that tensor, in the order of the table. A bias has the name of
its weight, with ".bias" for ".weight", or else with "_bias" after it. A name with `{}` stands for one tensor for each
expert, or for each layer."""


class Interleaved(str):
    """Names a tensor that has a run of each of its roles for the first group of heads, then for the second, and on."""


class Transposed(str):
    """Names a matrix that is stored as `[inputs, outputs]`. No quantised format stores it so."""


@dataclasses.dataclass(frozen=True)
class WeightScope:
    """Where a layer's weights come from, and what they are split over."""

    prefix: str  # of its tensors' names
    layouts: Sequence[Names]  # each weight is read in the one that `stored` has most of, or else in the first
    hidden_size: int
    mesh: MeshShape
    stored: Container[str] = ()  # the checkpoint's tensors
    schemes: Mapping[str, Scheme] = dataclasses.field(default_factory=dict)
    place: str = ""  # goes before a role, to tell the layers apart

    def under(self, prefixes: Sequence[str], role: str) -> "WeightScope":
        """With the first of these prefixes under which that role is stored."""
        scopes = [dataclasses.replace(self, prefix=prefix) for prefix in prefixes]
        return max(scopes, key=lambda scope: scope.name(role) in self.stored)

    def layer(self, index: int) -> "WeightScope":
        return dataclasses.replace(self, prefix=self.name("layers").format(index) + ".", place=f"{index}.")

    def name(self, role: str) -> str:
        return self.prefix + self._layout([role])[role]

    def tensor(self, role: str, size: int, *shape: int, **options: Any) -> Any:
        return self.sections({role: size}, *shape, **options)[0]

    def sections(
        self, sizes: dict[str, int], *shape: int, bias: bool = False, experts: int = 0, groups: int = 1, **options: Any
    ) -> list[Any]:
        """A spec of `[size, *shape]` for each role, or of `[experts, size, *shape]`."""
        names, axis, found = self._layout(sizes), int(experts > 0), dict[str, Any]()
        for name in {names[role] for role in sizes}:
            roles = [role for role in names if role in sizes and names[role] == name]
            path = self.prefix + (_bias_of(name) if bias else name)
            size = sum(sizes[role] for role in roles)
            if "{}" in name:
                whole = stacked([path.format(expert) for expert in range(experts)], size, *shape)
            elif isinstance(name, Transposed) and shape and not self._is_quantized(path):
                whole = transposed(path, *[experts] * axis, *shape, size, axis=axis, **options)
            else:
                whole = tensor(path, *[experts] * axis, size, *shape, **options)
            turns = groups if isinstance(name, Interleaved) else 1
            runs = whole.cut(axis, [sizes[role] // turns for role in roles] * turns)
            found |= {role: concatenate(runs[index :: len(roles)], axis) for index, role in enumerate(roles)}
        return [self.matrix(role, found[role]) if shape else found[role] for role in sizes]

    def matrix(self, role: str, spec: WeightSpec) -> Any:
        return spec.as_matrix(self.place + role, self.schemes.get(self.place + role))

    def _is_quantized(self, path: str) -> bool:
        return isinstance(self.stored, Mapping) and path in self.stored and self.stored[path].scheme is not None

    def _layout(self, roles: Collection[str]) -> Names:
        def hits(names: Names) -> int:  # of two experts, since a damaged checkpoint may lack one
            return sum(self.prefix + names[role].format(index) in self.stored for role in roles for index in (0, 1))

        return max(self.layouts, key=hits)


def _bias_of(name: str) -> str:
    return name.removesuffix("weight") + "bias" if name.endswith("weight") else f"{name}_bias"
