"""Logits for drafting, from a 4-bit copy of the output matrix. Each draft would otherwise read all of the wide one.

Rounding alone would change a fifth of the drafts. So the copy only finds the likely tokens, and those are scored again
with their own rows. The model's logits never use it, so it changes no output.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfer.core.kernel_report import KernelReport
from jaxinfer.models.decoder import Model, compute_logits
from jaxinfer.models.layers.context import StepContext
from kernels_pallas import projection
from kernels_pallas.numerics import gather_rows
from kernels_pallas.quantized import rounding
from kernels_pallas.quantized.weight import Factor, Quantized, Scheme, is_quantized

SCHEME = Scheme("int4", (Factor("bfloat16", 64),), zeros=True)  # which rounds with no search, as each `generate` must
CANDIDATES = 256
MAX_ROWS = 32  # the gain shrinks with more, whose candidates are all read too

_round = jax.jit(functools.partial(rounding.quantize, scheme=SCHEME, dtype=jnp.bfloat16))


def narrow_copy(model: Model, kernels: KernelReport) -> Quantized | None:
    """None where no kernel would make it quicker. A mesh splits the wide matrix, so that it costs each device less."""
    (weight,) = model._lm_head.matrices
    suits = model.mesh is None and model.dtype == jnp.bfloat16 and not is_quantized(weight)
    if (
        not suits
        or kernels["projection"].backend not in projection.HOPPER
        or weight.shape[0] % 64
        or weight.shape[1] % 128
    ):
        return None
    return _round(weight)


def draft_logits(
    model: Model, copy: Quantized | None, hidden: Float[Array, "rows hidden"], ctx: StepContext
) -> Float[Array, "rows vocab"]:
    if copy is None or len(hidden) > MAX_ROWS or model._head_lora is not None:
        return compute_logits(model, hidden, ctx)
    rough = projection.linear(hidden, copy, backend=ctx.backend("projection"))
    return model.config.multipliers.of_logits(rescored(rough, hidden, *model._lm_head.matrices))


def rescored(
    rough: Float[Array, "rows vocab"], hidden: Float[Array, "rows hidden"], weight: Float[Array, "vocab hidden"]
) -> Float[Array, "rows vocab"]:
    """The candidates are the best of every so many ids, which needs no sort. Likely tokens seldom share such a set."""
    count = math.gcd(CANDIDATES, len(weight))
    by_set = rough.reshape(len(rough), -1, count)
    best = by_set.argmax(axis=1)  # [rows, count]
    exact = (gather_rows(weight, best * count + jnp.arange(count)).astype(jnp.float32) * hidden[:, None]).sum(axis=2)
    return jnp.where(jnp.arange(by_set.shape[1])[:, None] == best[:, None], exact[:, None], by_set).reshape(rough.shape)
