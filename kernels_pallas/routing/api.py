"""The entry point of routing, and the choice of its back end."""

import functools
from typing import Any

import jax
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import Backend, Choice, Portable, choose_if_suited

MAX_TOKENS = 256  # the kernel saves launches, which count for little in a longer step
MAX_EXPERTS, MAX_TOP_K = 512, 32


def select(request: str, device: Any, *, experts: int, top_k: int, unusual: str | None) -> Choice:
    """`unusual` is what the router does that the kernel does not."""
    obstacle = unusual and f"the kernel does not take {unusual}"
    if experts > MAX_EXPERTS or top_k > MAX_TOP_K:
        obstacle = f"the kernel chooses up to {MAX_TOP_K} of up to {MAX_EXPERTS} experts, not {top_k} of {experts}"
    return choose_if_suited("routing", request, device, obstacle, Portable())


@functools.partial(jax.jit, static_argnames=("top_k", "renormalise", "scale", "backend"))
def route(
    logits: Float[Array, "tokens experts"],
    correction: Float[Array, " experts"] | None,
    *,
    top_k: int,
    renormalise: bool,
    scale: float = 1.0,
    backend: Backend,
) -> tuple[Float[Array, "tokens top_k"], Int[Array, "tokens top_k"]]:
    """The weights and the ids of the best experts, best first. Of equals it takes the lower id.

    The weights are a softmax. With a `correction` they are sigmoids, and the choice goes by the sum of the two.
    """
    from kernels_pallas.routing import mosaic_gpu  # slow to import, and needs a recent JAX

    return mosaic_gpu.route(logits, correction, top_k, renormalise, scale, interpret=backend == "interpret")
