"""A mixed step: a chunk of prefill and a step of decoding, in one pass over the weights.

Norms, projections and experts see all the tokens as `[tokens, 1, hidden]`. Each mixer runs twice, with the kernels of
either kind of work. The decoding tokens lie in empty tiles at the chunk's end, so that the chunk is never copied out.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Int

from jaxinfer.cache.groups import Cache
from jaxinfer.cache.tiles import Chunk, Tiles, cut_tiles
from jaxinfer.cache.view import LayerCache, layer_caches
from jaxinfer.decoding import loop
from jaxinfer.decoding.config import Plugins
from jaxinfer.decoding.passes import Pass, Runs, reserve, tokens_of
from jaxinfer.models.decoder import Model, run_decoder
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.decoder_layer import Mixer
from jaxinfer.models.layers.linear import Linear
from jaxinfer.sampling.row_state import Emitted, RowState


def mixed_step(
    model: Model, cache: Cache, rows: RowState, prompts: Cache, runs: Runs, plugins: Plugins, ctx: StepContext
) -> tuple[Cache, RowState, Emitted, Chunk, Int[Array, " seqs"]]:
    """Steps the `rows` of `cache`, and prefills `runs`, whose tiles hold at most `runs.max_count` tokens together.

    `prompts` has the same pools, and the tables of the runs' sequences. Also returns the chunk, and their statuses.
    Where sequences have adapters of their own, those of the prompts follow those of the rows.
    """
    cache, rows, stepping, step = loop.begin_step(cache, rows, plugins)
    prompts, counts, status = reserve(prompts, runs.counts, runs.max_count)
    num_tiles = runs.max_count // runs.tile_width + -(-stepping.size // runs.tile_width)
    chunk = cut_tiles(prompts.lengths, counts, runs.tile_width, jnp.arange(num_tiles, dtype=jnp.int32))
    tokens, parts = tokens_of(runs.tokens, chunk, runs.first - prompts.lengths), _Parts(chunk, step)

    layers = tuple(each.with_mixers(lambda mixer: _PartByPart(mixer, parts)) for each in model.layers)
    indices, flat = range(len(layers)), parts.join(tokens[:, :-1], stepping)
    views: Any = list(zip(layer_caches(prompts, indices, chunk), layer_caches(cache, indices, step), strict=True))
    hidden, views, load = run_decoder(dataclasses.replace(model, layers=layers), flat, views, ctx.over(parts.flat))
    prefilled, stepped = parts.split(hidden)
    done = Chunk(chunk, jnp.where(chunk.positions[..., None] >= 0, prefilled, 0), tokens[:, 1:])
    if plugins.drafter is not None:  # which writes only to a group of its own
        prompts = plugins.drafter._on_prefill(model, prompts, done, ctx)
        cache = dataclasses.replace(
            prompts._with_blocks(lambda name, _: cache.groups[name].blocks), lengths=cache.lengths
        )
    return *loop.end_step(model, cache, rows, plugins, Pass(ctx.over(step), stepped, views, load), ctx), done, status


@struct.dataclass
class _Parts:
    chunk: Tiles
    step: Tiles

    @property
    def flat(self) -> Tiles:
        """A tile for each token."""
        chunk, step = self.chunk.positions, self.step.positions
        positions = self.join(chunk, step)[:, 0]
        seqs = self.join(
            jnp.broadcast_to(len(step) + self.chunk.seq[:, None], chunk.shape),
            jnp.broadcast_to(self.step.seq[:, None], step.shape),
        )
        return Tiles(seqs[:, 0], positions, (positions >= 0).astype(jnp.int32), 1, chained=False)

    def join(self, of_chunk: jax.Array, of_step: jax.Array) -> jax.Array:
        flat, last = (each.reshape(-1, 1, *each.shape[2:]) for each in (of_chunk, of_step))
        return lax.dynamic_update_slice_in_dim(flat, last, len(flat) - len(last), axis=0)

    def split(self, flat: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The chunk's padding then holds the step's values."""
        chunk, step = ((len(each.seq), each.width, *flat.shape[2:]) for each in (self.chunk, self.step))
        return flat.reshape(chunk), flat[-step[0] * step[1] :].reshape(step)


@struct.dataclass
class _PartByPart:
    """Stands in for a mixer. It takes the cache as each part sees it, and returns the step's."""

    mixer: Mixer
    parts: _Parts

    @property
    def input(self) -> Linear:
        return self.mixer.input

    @property
    def output(self) -> Linear:
        return self.mixer.output

    def __call__(
        self, projected: jax.Array, views: tuple[LayerCache, LayerCache], ctx: StepContext
    ) -> tuple[jax.Array, LayerCache]:
        of_chunk, of_step = self.parts.split(projected)
        of_chunk, view = self.mixer(of_chunk, views[0], ctx.over(self.parts.chunk))
        # The chunk must have read the pool before the step writes to it, or XLA would copy the pool.
        of_chunk, pool = lax.optimization_barrier((of_chunk.astype(ctx.dtype), view.pool))
        of_step, view = self.mixer(of_step, dataclasses.replace(views[1], pool=pool), ctx.over(self.parts.step))
        return self.parts.join(of_chunk, of_step.astype(ctx.dtype)), view
