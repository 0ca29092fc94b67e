"""The entry point of top-k and top-p, and the choice of their back end."""

import functools
from typing import Any

import jax

from kernels_pallas.backend import Backend, Choice, choose
from kernels_pallas.truncation import plain
from kernels_pallas.truncation.inputs import Column, Filters, Logits


def select(request: str, device: Any) -> Choice:
    return choose("truncation", request, device, None)


@functools.partial(jax.jit, static_argnames="backend")
def best_and_cut(logits: Logits, filters: Filters, *, backend: Backend = "plain") -> tuple[Column, Column]:
    """Each row's largest logit, and the depth down to which it keeps its tokens. Top-p applies to what top-k keeps."""
    if backend == "plain":
        return plain.best_and_cut(logits, filters)
    from kernels_pallas.truncation import mosaic_gpu  # slow to import, and needs a recent JAX

    return mosaic_gpu.best_and_cut(logits, filters, interpret=backend == "interpret")
