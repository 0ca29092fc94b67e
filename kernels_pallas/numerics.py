"""Matrix products that keep f32 meaning f32 on every device."""

import jax
import jax.numpy as jnp
from jax import lax


def product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """An einsum with an f32 result."""
    if jax.default_backend() == "cpu":  # it lacks most batched 16-bit products
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    return jnp.einsum(spec, a, b, precision=exact_precision(a.dtype), preferred_element_type=jnp.float32)


def exact_precision(dtype: jnp.dtype) -> lax.Precision:
    """GPUs and TPUs round f32 operands to 10 or 7 bits unless told otherwise."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT
