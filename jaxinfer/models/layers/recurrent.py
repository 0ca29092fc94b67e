"""What recurrent mixers share: a causal convolution, a state that decays, and the commit of drafts."""

import dataclasses
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.cache.allocator import NO_BLOCK
from jaxinfer.cache.tiles import Tiles
from jaxinfer.cache.view import LayerCache
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.linear import Linear
from jaxinfer.models.weights import FusedWeights
from jaxinfer.parallel.rules import HeadSplit
from kernels_pallas import gated_delta

Tree = TypeVar("Tree")


@struct.dataclass
class RecurrentMixer:
    op: ClassVar[str] = ""  # the kernel that may stand in for `mix` in decoding, if it has one

    input: Linear
    conv: FusedWeights  # [taps, 1, channels]
    output: Linear
    split: HeadSplit = struct.field(pytree_node=False)

    def __call__(self, projected: jax.Array, cache: LayerCache | None, ctx: StepContext) -> tuple[jax.Array, Any]:
        mixed, updated = self.mix(projected, cache, ctx)
        return mixed, dataclasses.replace(updated, pending=projected) if cache and ctx.tiles.tentative else updated

    def commit(self, cache: LayerCache, ctx: StepContext) -> LayerCache:
        """A state cannot be rolled back, so the kept tokens are folded in again from their saved projections."""
        return self.mix(cache.pending, cache, ctx)[1]

    def mix(self, projected: jax.Array, cache: LayerCache | None, ctx: StepContext) -> tuple[jax.Array, Any]:
        """Tentative tiles leave the cache as it was."""
        raise NotImplementedError

    def convolve(
        self, x: Float[Array, "tiles width channels"], cache: LayerCache | None, ctx: StepContext
    ) -> tuple[Float[Array, "tiles width channels"], LayerCache | None]:
        """The causal convolution of each channel, in f32, and the cache with its window moved on."""
        taps, width = self.conv.joined()[:, 0].astype(jnp.float32), x.shape[1]
        before = jnp.zeros((len(x), len(taps) - 1, x.shape[2]), x.dtype)
        if cache is not None:
            before, cache = self.slide_window(x, cache, ctx.tiles)
        extended = jnp.concatenate([before, x], axis=1)
        terms = [extended[:, index : index + width] * tap for index, tap in enumerate(taps)]
        if ctx.packed:  # no tap reaches into the sequence before
            terms = [jnp.where(ctx.positions[..., None] >= back, x, 0) for back, x in enumerate(reversed(terms))][::-1]
        return sum(terms[1:], terms[0]), cache

    @staticmethod
    def slide_window(
        inputs: Float[Array, "tiles width channels"], view: LayerCache, tiles: Tiles, name: str = "windows"
    ) -> tuple[Float[Array, "tiles taps-1 channels"], LayerCache]:
        """Returns the inputs before each tile, and keeps each sequence's last real ones unless they are tentative."""
        windows, slots = view.pool[name], view.table[:, 0]
        num_slots, size, _ = windows.shape
        before = jnp.where((tiles.start == 0)[:, None, None], 0, windows[jnp.maximum(slots, 0)])
        before = before.astype(inputs.dtype)  # exact: they were such inputs
        if tiles.chained:
            tails = jnp.concatenate([before, inputs[:, -size:]], axis=1)[:, -size:]
            before = jnp.where(tiles.follows_previous[:, None, None], jnp.roll(tails, 1, axis=0), before)
        # Without the barrier XLA reads the pool again for each user of `before`, and copies it to allow that.
        before = lax.optimization_barrier(before)
        if tiles.tentative:
            return before, view

        # Indices into `before` followed by `inputs`. Joining the two would copy all the inputs.
        places = (tiles.count[:, None] + jnp.arange(size))[..., None]
        older = jnp.take_along_axis(before, places, axis=1, mode="clip")
        newer = jnp.take_along_axis(inputs, jnp.maximum(places - size, 0), axis=1, mode="clip")
        last = jnp.where(places < size, older, newer).astype(windows.dtype)
        stores = (slots != NO_BLOCK) & ~jnp.roll(tiles.follows_previous, -1)
        windows = windows.at[jnp.where(stores, slots, num_slots)].set(last, mode="drop")
        return before, view.updated(**{name: windows})


def fold(
    inputs: gated_delta.DeltaInputs, cache: LayerCache | None, ctx: StepContext, ops: tuple[str, str]
) -> tuple[Float[Array, "tiles width heads value_dim"], LayerCache | None]:
    """Runs the recurrence on inputs whose padding is zero. `ops` names its decoding and its prefill in the report."""
    precision = lax.Precision.HIGHEST if ctx.dtype == jnp.float32 else lax.Precision.HIGH
    if cache is None:
        starts = ctx.positions == 0 if ctx.packed else None
        return gated_delta.delta_rule_sequences(inputs, starts, precision=precision), None
    tiles, backend = ctx.tiles, ctx.backend(ops[ctx.tiles.chained])
    stored = cache.pool["states"], cache.table[:, 0], tiles.start == 0
    if tiles.chained:
        mixed, states = gated_delta.delta_rule_chunks(inputs, *stored, precision=precision, backend=backend)
    else:
        mixed, states = gated_delta.delta_rule_step(inputs, *stored, store=not tiles.tentative, backend=backend)
    return mixed, cache.updated(states=states)


def zero_padding(inputs: Tree, positions: Int[Array, "tiles width"]) -> Tree:
    """Zeroed, not only gated off: a rejected draft may have been NaN."""
    return jax.tree.map(lambda x: jnp.where((positions >= 0).reshape(*x.shape[:2], *[1] * (x.ndim - 2)), x, 0), inputs)
