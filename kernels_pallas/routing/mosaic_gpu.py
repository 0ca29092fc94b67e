"""Routing for any recent GPU, in Mosaic GPU. A thread block takes a token, and picks its experts one after another.

XLA needs five kernels for it, one of them a sort.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper

# Each warp holds the whole vector, so that no search has to wait for another warp.
IN_EACH_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((32,), (1,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1
)


def route(
    logits: jax.Array, correction: jax.Array | None, top_k: int, renormalise: bool, scale: float, *, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """See `api.route`."""
    spare = 0, -logits.shape[1] % 32  # experts that rank last, and weigh nothing
    logits = jnp.pad(logits, ((0, 0), spare), constant_values=-jnp.inf)
    correction = None if correction is None else jnp.pad(correction, spare, constant_values=-jnp.inf)
    tokens, experts = logits.shape

    def load(ref: Any) -> jax.Array:
        return plgpu.load(ref, layout=IN_EACH_WARP, optimized=False).astype(jnp.float32)

    def kernel(logits: Any, correction: Any, weights: Any, ids: Any) -> None:
        token = lax.axis_index("token")
        ranked = load(logits.at[token])
        if correction is None:
            scores = jnp.exp(ranked - ranked.max())
        else:
            scores = hopper.sigmoid(ranked)
            ranked = scores + load(correction)
        # -inf is kept to mark the experts that are taken, so that even a token of NaN gets distinct ones.
        ranked = jnp.where(ranked > (lowest := float(jnp.finfo(jnp.float32).min)), ranked, lowest)
        places, chosen = plgpu.layout_cast(lax.iota(jnp.int32, experts), IN_EACH_WARP), []
        for _ in range(top_k):
            best = jnp.where(ranked == ranked.max(), places, experts).min()
            chosen.append((best, jnp.where(places == best, scores, 0).sum()))
            ranked = jnp.where(places == best, -jnp.inf, ranked)
        total = sum((score for _, score in chosen), 1e-20) if renormalise else scores.sum() if correction is None else 1
        for nth, (best, score) in enumerate(chosen):
            weights[token, nth], ids[token, nth] = score * (scale / total), best

    return plgpu.kernel(
        kernel,
        out_type=tuple(jax.ShapeDtypeStruct((tokens, top_k), dtype) for dtype in (jnp.float32, jnp.int32)),
        grid=(tokens,),
        grid_names=("token",),
        kernel_name="routing",
        **hopper.options(interpret),
    )(logits, correction)
