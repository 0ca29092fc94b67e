"""Hashed n-gram embeddings, which some of Qwen4's layers add to the residual streams before all else.

Each stream gates the embedding of the last few tokens, and a dilated convolution follows. Both look back, so such a
layer keeps two windows beside its recurrent state: one of tokens, and one of the convolution's inputs.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from jaxinfer.cache.specs import GroupSpec, NgramRecurrentSpec
from jaxinfer.cache.view import LayerCache
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.decoder_layer import Layer
from jaxinfer.models.layers.hyper_connection import HyperConnectionConfig, StreamNorm
from jaxinfer.models.layers.linear import Linear, embed
from jaxinfer.models.layers.ngram_hash import NgramHash
from jaxinfer.models.layers.norm import Residual
from jaxinfer.models.layers.recurrent import RecurrentMixer, zero_padding
from jaxinfer.models.scope import WeightScope
from jaxinfer.models.weights import FusedWeights, concatenate, tensor, transposed
from jaxinfer.parallel.rules import Split

MIN_MATCH = 1e-6  # under a square root, whose slope at 0 is infinite


@dataclasses.dataclass(frozen=True)
class NgramConfig:
    hash: NgramHash
    rows: int  # of the table, which may be padded
    shards: int  # the tensors in which a checkpoint stores it
    size: int  # of all heads' embeddings together
    separator: int  # the token that ends a document. It stands for those before it, and for those before the first
    conv_taps: int
    connection: HyperConnectionConfig

    @property
    def order(self) -> int:
        """The tokens in the longest n-gram, which is also the step between the convolution's taps."""
        return len(self.hash.multipliers)

    @property
    def conv_reach(self) -> int:
        return (self.conv_taps - 1) * self.order

    def added_to(self, layer: Layer, scope: WeightScope) -> "NgramLayer":
        hidden, rows = scope.hidden_size, scope.mesh.split("vocabulary entries", self.rows)
        width = self.connection.streams * hidden
        table = scope.matrix("ngram.embedding", self._table(scope)).split(0, rows)
        taps = transposed(scope.name("ngram.conv"), width, 1, self.conv_taps)
        projections = FusedWeights.of(scope.sections({"ngram.key": width, "ngram.value": hidden}, self.size))
        norms = (self.connection.stream_norm(scope, f"ngram.{part}_norm") for part in ("query", "key", "conv"))
        ngrams = NgramEmbedding(
            _Table(table, self, rows), Linear(projections), _Convolution(taps, self.order), tuple(norms)
        )
        return NgramLayer(**vars(layer), ngrams=ngrams)

    def cache_spec(self, of_mixer: GroupSpec, hidden_size: int) -> NgramRecurrentSpec:
        inputs = self.conv_reach, self.connection.streams * hidden_size
        return NgramRecurrentSpec(**vars(of_mixer), num_tokens=self.order - 1, inputs_shape=inputs)

    def constants(self, scope: WeightScope) -> dict[str, np.ndarray]:
        """Checkpoints store the hash too, though it follows from the config."""
        parts = {"multipliers": self.hash.multipliers, "primes": self.hash.primes, "offsets": self.hash.offsets}
        return {scope.name(f"ngram.{part}"): np.asarray(values, np.int64) for part, values in parts.items()}

    def _table(self, scope: WeightScope) -> Any:
        name, dim = scope.name("ngram.embedding"), self.size // len(self.hash.primes)
        step = -(-self.rows // self.shards) if "{}" in name else self.rows
        sizes = [min(step, self.rows - start) for start in range(0, self.rows, step)]
        if isinstance(stored := scope.stored, Mapping):  # a checkpoint may be cut otherwise than its config says
            names = itertools.takewhile(stored.__contains__, map(name.format, range(len(stored))))
            found = [size for each in dict.fromkeys(names) for size in stored[each].shape[:1]]
            sizes = found if sum(found) == self.rows else sizes
        return concatenate([tensor(name.format(shard), size, dim) for shard, size in enumerate(sizes)])


class _LooksBack:
    """Like a mixer, it takes the layer's cache. Of that it has one array, a window of its last inputs."""

    window: ClassVar[str]

    def __call__(self, x: jax.Array, cache: LayerCache | None, ctx: StepContext) -> tuple[jax.Array, Any]:
        raise NotImplementedError

    def commit(self, cache: LayerCache, ctx: StepContext) -> LayerCache:
        return self._slide(cache.pending, cache, ctx)[1]

    def _earlier(
        self, x: Float[Array, "tiles width channels"], lags: range, cache: LayerCache | None, ctx: StepContext
    ) -> tuple[list[jax.Array], Any]:
        """The inputs of so many tokens before, which are zeros before a sequence's start."""
        before = jnp.zeros((len(x), max(lags), x.shape[2]), x.dtype)
        if cache is not None:
            before, cache = self._slide(x, cache, ctx)
        extended, positions = jnp.concatenate([before, x], axis=1), ctx.positions[..., None]
        return [jnp.where(positions >= lag, extended[:, max(lags) - lag :][:, : x.shape[1]], 0) for lag in lags], cache

    def _slide(self, x: jax.Array, cache: LayerCache, ctx: StepContext) -> tuple[jax.Array, LayerCache]:
        before, cache = RecurrentMixer.slide_window(x, cache, ctx.tiles, self.window)
        return before, dataclasses.replace(cache, pending=x if ctx.tiles.tentative else None)


@struct.dataclass
class _Table(_LooksBack):
    window: ClassVar[str] = "ngram_tokens"
    weight: Float[Array, "rows dim"]
    config: NgramConfig = struct.field(pytree_node=False)
    rows: Split = struct.field(pytree_node=False)

    def __call__(
        self, tokens: Int[Array, "tiles width"], cache: LayerCache | None, ctx: StepContext
    ) -> tuple[Float[Array, "tiles width size"], Any]:
        config, lags = self.config, range(1, self.config.order)
        earlier, cache = self._earlier(tokens[..., None], lags, cache, ctx)
        before = jnp.concatenate(earlier, axis=-1)
        is_cut_off = (before == config.separator) | (ctx.positions[..., None] < np.asarray(lags))
        before = jnp.where(jnp.cumsum(is_cut_off, axis=-1) > 0, config.separator, before)
        rows = config.hash(jnp.concatenate([tokens[..., None], before], axis=-1))
        found = embed(self.weight, rows, self.rows).reshape(*tokens.shape, -1)
        return zero_padding(found.astype(ctx.dtype), ctx.positions), cache


@struct.dataclass
class _Convolution(_LooksBack):
    window: ClassVar[str] = "ngram_inputs"
    taps: Float[Array, "taps 1 channels"]  # the earliest first
    dilation: int = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array, cache: LayerCache | None, ctx: StepContext) -> tuple[jax.Array, Any]:
        earlier, cache = self._earlier(x, range(0, len(self.taps) * self.dilation, self.dilation), cache, ctx)
        terms = [each * tap.astype(jnp.float32) for each, tap in zip(earlier, self.taps[::-1], strict=True)]
        return jax.nn.silu(sum(terms[1:], terms[0])).astype(ctx.dtype), cache


@struct.dataclass
class NgramEmbedding:
    table: _Table
    projection: Linear  # to a key for each stream, and then one value
    convolution: _Convolution
    norms: tuple[StreamNorm, ...]  # of the streams, of the keys, and of the convolution's inputs

    def __call__(self, streams: jax.Array, caches: list[Any], ctx: StepContext) -> tuple[jax.Array, list[Any]]:
        """What the streams gain. `caches` are those of the table and of the convolution."""
        query_norm, key_norm, conv_norm = self.norms
        embeddings, of_table = self.table(ctx.tokens, caches[0], ctx)
        keys, value = jnp.split(ctx.linear(embeddings, self.projection), [streams.shape[2]], axis=-1)
        match = (query_norm(streams).astype(jnp.float32) * key_norm(keys)).sum(axis=-1) * value.shape[2] ** -0.5
        gates = jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt(jnp.maximum(jnp.abs(match), MIN_MATCH)))
        gated = (gates[..., None] * value[:, :, None]).astype(ctx.dtype).reshape(streams.shape)
        convolved, of_convolution = self.convolution(conv_norm(gated).reshape(streams.shape), caches[1], ctx)
        return gated + convolved, [of_table, of_convolution]


@struct.dataclass
class NgramLayer(Layer):
    """The mixer, the table and the convolution each see their own arrays of the layer's pool."""

    ngrams: NgramEmbedding = cast(Any, None)

    def __repr__(self) -> str:
        return f"NgramEmbedding + {super().__repr__()}"

    def __call__(self, x: Residual, cache: Any, ctx: StepContext) -> tuple[Residual, Any, jax.Array | None]:
        of_mixer, *others = _divided(cache)
        update, others = self.ngrams(streams := x.total(), others, ctx)
        x, of_mixer, load = super().__call__(Residual.start(streams + update, x.factor), of_mixer, ctx)
        return x, cache and _joined([of_mixer, *others]), load

    def commit(self, cache: LayerCache, ctx: StepContext) -> LayerCache:
        parts: Any = self.mixer, self.ngrams.table, self.ngrams.convolution
        views = zip(parts, _divided(cache.cut_to(ctx.tiles)), cache.pending, strict=True)
        return _joined([part.commit(dataclasses.replace(view, pending=own), ctx) for part, view, own in views])

    def with_mixers(self, wrap: Callable[[Any], Any]) -> Layer:
        table, convolution = wrap(self.ngrams.table), wrap(self.ngrams.convolution)
        ngrams = dataclasses.replace(self.ngrams, table=table, convolution=convolution)
        return dataclasses.replace(self, mixer=wrap(self.mixer), ngrams=ngrams)


def _divided(views: Any) -> list[Any]:
    """A step may have no view of the cache, one or several."""

    def with_only(names: Collection[str]) -> Any:
        def narrow(view: LayerCache) -> LayerCache:
            return dataclasses.replace(view, pool={name: view.pool[name] for name in names})

        return jax.tree.map(narrow, views, is_leaf=lambda node: isinstance(node, LayerCache))

    return [with_only(names) for names in (("states", "windows"), [_Table.window], [_Convolution.window])]


def _joined(views: list[LayerCache]) -> LayerCache:
    """Only the mixer, which is first, can have anything pending but drafts."""
    pool = {name: array for view in views for name, array in view.pool.items()}
    has_drafts = views[1].pending is not None
    pending = [view.pending for view in views] if has_drafts else views[0].pending
    return dataclasses.replace(views[0], pool=pool, pending=pending)
