"""What recurrent mixers share: a causal convolution, a state that decays, and the commit of drafts."""

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float

from jaxinfer.cache.view import LayerCache, kernels_of, prepend_window, store_window
from jaxinfer.models.layers import InputProjection, OutputProjection
from jaxinfer.models.weights import Sections
from jaxinfer.parallel.rules import HeadSplit
from kernels_pallas import gated_delta


@struct.dataclass
class RecurrentMixer:
    input: InputProjection
    conv: Sections  # [taps, 1, channels]
    output: OutputProjection
    split: HeadSplit = struct.field(pytree_node=False)

    def __call__(
        self, x: jax.Array, positions: jax.Array, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        projected = self.input(x, kernels_of(cache))
        mixed, cache = self.mix(projected, positions, cache)
        if cache is not None and cache.tiles.tentative:
            cache = dataclasses.replace(cache, pending=projected)
        return self.output(mixed, kernels_of(cache)), cache

    def commit(self, cache: LayerCache) -> LayerCache:
        """A state cannot be rolled back, so the kept tokens are folded in again from their saved projections."""
        return cast(LayerCache, self.mix(cache.pending, cache.tiles.positions, cache)[1])

    def mix(
        self, projected: jax.Array, positions: jax.Array, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        """All that lies between the two projections. Tentative tiles leave the cache as it was."""
        raise NotImplementedError

    def convolve(
        self, x: Float[Array, "tiles width channels"], cache: LayerCache | None
    ) -> tuple[Float[Array, "tiles width channels"], LayerCache | None]:
        """In f32."""
        taps, width = self.conv.joined()[:, 0].astype(jnp.float32), x.shape[1]
        extended = jnp.pad(x, ((0, 0), (len(taps) - 1, 0), (0, 0))) if cache is None else prepend_window(x, cache)
        if cache is not None and not cache.tiles.tentative:
            cache = store_window(extended, cache)
        terms = [extended[:, index : index + width] * tap for index, tap in enumerate(taps)]
        return sum(terms[1:], terms[0]), cache


def fold(
    inputs: gated_delta.DeltaInputs, positions: jax.Array, cache: LayerCache | None, dtype: Any, ops: tuple[str, str]
) -> tuple[Float[Array, "tiles width heads value_dim"], LayerCache | None]:
    """Runs the recurrence over the real tokens. `ops` names its decoding and its prefill in the kernel report."""
    # Padding is zeroed, not only gated off: a rejected draft may have been NaN.
    inputs = jax.tree.map(
        lambda x: jnp.where((positions >= 0).reshape(*x.shape[:2], *[1] * (x.ndim - 2)), x, 0), inputs
    )
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.HIGH
    if cache is None:
        return gated_delta.delta_rule_sequences(inputs, precision=precision), None
    tiles, backend = cache.tiles, cache.kernels[ops[cache.tiles.chained]].backend
    stored = cache.pool["states"], cache.table[:, 0], tiles.start == 0
    if tiles.chained:
        mixed, states = gated_delta.delta_rule_chunks(inputs, *stored, precision=precision, backend=backend)
    else:
        mixed, states = gated_delta.delta_rule_step(inputs, *stored, store=not tiles.tentative, backend=backend)
    return mixed, cache.updated(states=states)
