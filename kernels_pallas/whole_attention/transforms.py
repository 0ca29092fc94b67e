"""Lets a function with nothing but a value and a backward pass stand in for one that JAX can transform in every way.

cuDNN's attention is such a function. Called directly, it would break `jax.jvp`, second derivatives and some uses of
`jax.vmap`. Here those get the reference.
"""

import functools
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from kernels_pallas.stand_in import Function, stand_in


def with_fast_gradient(fast: Function, reference: Function) -> Function:
    """Both take `(*inputs, constant)`, and return an array like the first input."""
    backward = stand_in(functools.partial(_backward, fast), functools.partial(_backward, reference))
    function = jax.custom_jvp(stand_in(fast, reference))

    @function.defjvp
    def _(arguments: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        return function(*arguments), _tangent_p.bind(*arguments, *tangents[:-1], reference=reference, backward=backward)

    return function


def _backward(function: Function, cotangent: jax.Array, *arguments: Any) -> tuple[jax.Array, ...]:
    *inputs, constant = arguments
    return jax.vjp(lambda *inputs: function(*inputs, constant), *inputs)[1](cotangent)


def _tangent(*operands: Any, reference: Function, backward: Function) -> jax.Array:
    """Of the inputs, the constant and the inputs' tangents. A gradient only transposes it, and never computes it."""
    count = len(operands) // 2
    return jax.jvp(lambda *inputs: reference(*inputs, operands[count]), operands[:count], operands[count + 1 :])[1]


def _transpose(cotangent: Any, *operands: Any, reference: Function, backward: Function) -> list[Any]:
    arguments = operands[: len(operands) // 2 + 1]
    return [None] * len(arguments) + list(backward(ad.instantiate_zeros(cotangent), *arguments))


def _differentiate(operands: Any, tangents: Any, **functions: Function) -> Any:
    return jax.jvp(
        functools.partial(_tangent, **functions), tuple(operands), tuple(map(ad.instantiate_zeros, tangents))
    )


def _batch(operands: Any, axes: Any, **functions: Function) -> tuple[jax.Array, int]:
    return jax.vmap(functools.partial(_tangent, **functions), tuple(axes))(*operands), 0


_tangent_p = Primitive("attention_tangent")
_tangent_p.def_impl(_tangent)
_tangent_p.def_abstract_eval(lambda first, *others, **functions: first)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_tangent, multiple_results=False))
ad.primitive_transposes[_tangent_p] = _transpose
ad.primitive_jvps[_tangent_p] = _differentiate
batching.primitive_batchers[_tangent_p] = _batch
