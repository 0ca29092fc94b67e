"""Runs a stack of layers: the model's own, or the one layer of an MTP head."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.cache.view import LayerCache
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.decoder_layer import Layer
from jaxinfer.models.layers.norm import Residual
from jaxinfer.models.layers.prefetch import read_order
from kernels_pallas import projection
from kernels_pallas.numerics import on_accelerator


def run_layers(
    layers: Sequence[Layer],
    x: Residual,
    caches: Sequence[Any],
    ctx: StepContext,
    after: Callable[[int, Residual], Residual] = lambda index, x: x,
    embeddings: jax.Array | None = None,
) -> tuple[Residual, list[Any], list[jax.Array]]:
    """Runs them in turn. Returns the stream, their caches, and the loads of those that have experts.

    `embeddings` has each layer's own, `[layers, tiles, width, size]`, in a model that has those.
    """
    run, ctx = _run_layer_again if ctx.remat else _run_layer, dataclasses.replace(ctx, hooks=None)
    prefetches = ctx.backend("projection") != "plain" and ctx.positions.size <= projection.MAX_ROWS
    prefetches &= len(layers) > 1
    updated, loads = list[Any](), []
    # The last layer prefetches for the first, only so that it reuses a trace.
    for index, (layer, cache, following) in enumerate(zip(layers, caches, (*layers[1:], layers[0]), strict=True)):
        if embeddings is not None:
            ctx = dataclasses.replace(ctx, layer_embedding=embeddings[index])
        if layer.kv_source is not None:
            cache = _borrowed(cache, updated[layer.kv_source])
        x, cache, load = run(layer, x, cache, ctx, read_order(following)[:1] if prefetches else ())
        x = after(index, x)
        updated.append(cache if layer.kv_source is None else cache and dataclasses.replace(cache, pool={}))
        loads += [] if load is None else [load]
    return x, updated, loads


def _borrowed(views: Any, lent: Any) -> Any:
    """A layer's views with the pool that another has written to. With no cache, that layer's keys and values."""
    if views is None:
        return lent
    return jax.tree.map(lambda view: view.updated(**lent.pool), views, is_leaf=lambda x: isinstance(x, LayerCache))


@jax.jit  # so that layers of one kind are traced and lowered once
def _run_layer(layer: Layer, x: Residual, cache: Any, ctx: StepContext, following: tuple[jax.Array, ...]) -> Any:
    return layer(x, cache, dataclasses.replace(ctx, read_order=read_order(layer) + following))


@jax.jit
def _run_layer_again(layer: Layer, x: Residual, *others: Any) -> Any:
    """A gradient keeps one array for the layer, its input, and runs it again for the rest."""

    def run(layer: Layer, total: jax.Array, *others: Any) -> Any:
        return _run_layer(layer, Residual.start(total, x.factor), *others)

    again, arguments = jax.checkpoint(run), (layer, total := x.total(), *others)
    if on_accelerator() or jax.__version_info__ >= (0, 11, 2):
        return again(*arguments)
    # The older CPU compiler would do every layer's second run at the start, and keep it all. In a branch, that has to
    # wait for the gradient from above. The compiler does not see that this one is always taken.
    shapes, first = jax.eval_shape(again, *arguments), total[0, 0, 0]

    def never(layer: Layer, total: jax.Array, *others: Any) -> Any:
        return jax.tree.map(lambda like: total if like.ndim == total.ndim else jnp.zeros_like(like), shapes)

    return lax.cond(first > first, never, again, *arguments)
