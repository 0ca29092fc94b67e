"""Lets a function that is quick only as it stands leave derivatives and `jax.vmap` to another."""

from collections.abc import Callable
from typing import Any

import jax

Function = Callable[..., Any]


def stand_in(fast: Function, reference: Function) -> Function:
    """`fast` where it is only evaluated."""
    evaluated = jax.custom_batching.custom_vmap(lambda *arguments: fast(*arguments))

    @evaluated.def_vmap
    def _(size: int, batched: list[Any], *arguments: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda each: 0 if each else None, batched)
        result = jax.vmap(reference, axes, axis_size=size)(*arguments)
        return result, jax.tree.map(lambda _: True, result)

    function = jax.custom_jvp(lambda *arguments: evaluated(*arguments))
    function.defjvp(lambda arguments, tangents: jax.jvp(reference, arguments, tangents))
    return lambda *arguments: function(*arguments)
