"""Reads what happens inside a model: its hidden states, where it attends, and which experts it chooses.

The layers know nothing of this. What is wanted from inside one is computed again from its input.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxinfer.core.devices import check_fits, device_of
from jaxinfer.core.errors import RequestError
from jaxinfer.core.interrupts import interruptible
from jaxinfer.core.limits import MAX_ROWS, bounded_list
from jaxinfer.core.quoting import listed, quoted
from jaxinfer.core.validation import is_integer, is_list, is_traced
from jaxinfer.models.decoder import Model
from jaxinfer.models.hooks import Hooks
from jaxinfer.models.layers.attention import AttentionConfig, Lent
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.moe import MoEConfig
from jaxinfer.models.layers.norm import Norm, Residual
from jaxinfer.models.sequences import Sequences, by_dp_rank, checked_sequences
from jaxinfer.models.spmd import on_mesh
from jaxinfer.parallel.experts import NO_EXPERT

# From a layer, its input and any keys and values that it is lent, arrays of [batch, length, ...].
Reader = Callable[[Any, Residual, Lent, StepContext], Any]


class ExpertChoices(NamedTuple):
    ids: Int[Array, "layers batch length top_k"]  # the likeliest first; -1 for padding
    weights: Float[Array, "layers batch length top_k"]


@interruptible
def hidden_states(
    model: Model,
    tokens: Any = None,
    *,
    layers: Sequence[int] | None = None,
    inputs_embeds: Any = None,
    segment_ids: Any = None,
    hooks: Hooks | None = None,
    remat: bool = True,
) -> Float[Array, "layers batch length hidden"]:
    """Gives the hidden states between a model's layers. It is pure and differentiable.

    They are numbered as in transformers. State 0 is the embeddings, state i enters layer i, and the last state comes
    out of the final norm. In a model with hyper-connections, such as Qwen4, the last state is narrower than the others,
    so ask for it in a call of its own.

    Args:
        model: A `Model`.
        tokens: An integer array `[batch, length]` that is padded on the right, or a list of rows of any lengths.
        layers: The indices of the states to return, which may count from the end. It is static. The default is all of
            them, one more than the model has layers.
        inputs_embeds, segment_ids, hooks: They give embeddings in the place of the tokens, pack several sequences into
            a row, and change the layers' outputs, as in `ji.forward`.
        remat: Whether a gradient computes each layer a second time to save memory, as in `ji.forward`.

    Returns:
        An array `[states, batch, length, hidden]`.

    Example:
        >>> ji.hidden_states(model, [[5, 6, 7, 8]], layers=[0, -1]).shape[:3]
        (2, 1, 4)
    """
    batch = checked_sequences(model, tokens, inputs_embeds, segment_ids, hooks, remat)
    chosen = _chosen(layers, [True] * (len(model.layers) + 1), "hidden states")
    sizes = {model.config.residual_size if index < len(model.layers) else model.config.hidden_size for index in chosen}
    if len(sizes) > 1:
        raise RequestError(
            f"This model's layers take several streams, {max(sizes)} wide, and its last state is {min(sizes)} wide. "
            f"Ask for layers=[-1] and for layers=range({len(model.layers)}) in separate calls."
        )
    _check_fits(model, batch, len(chosen) * max(sizes) * model.dtype.itemsize)
    return _read(model, batch, layers=chosen, read=_stream)


@interruptible
def attention_probs(
    model: Model,
    tokens: Any = None,
    *,
    layers: Sequence[int] | None = None,
    inputs_embeds: Any = None,
    segment_ids: Any = None,
    hooks: Hooks | None = None,
) -> Float[Array, "layers batch heads queries keys"]:
    """Gives the weight with which each head attends from each token to each other. It is pure.

    Args:
        model: A `Model`.
        tokens: An integer array `[batch, length]` that is padded on the right, or a list of rows of any lengths.
        layers: Indices of the model's layers, which may count from the end. It is static. The default is every layer
            that has attention.
        inputs_embeds, segment_ids, hooks: They give embeddings in the place of the tokens, pack several sequences into
            a row, and change the layers' outputs, as in `ji.forward`.

    Returns:
        An array `[layers, batch, heads, queries, keys]` in float32.

    Raises:
        RequestError: A chosen layer has no attention. The message lists those that do.

    Example:
        >>> probs = ji.attention_probs(model, [[5, 6, 7, 8]], layers=[-1])
        >>> probs[0, 0, 0, 0].tolist()  # the first token can attend only to itself
        [1.0, 0.0, 0.0, 0.0]
    """
    batch = checked_sequences(model, tokens, inputs_embeds, segment_ids, hooks)
    mixers: Any = model.config.mixers
    chosen = _chosen(layers, [isinstance(mixer, AttentionConfig) for mixer in mixers], "full attention")
    _check_fits(model, batch, 4 * batch.tokens.shape[1] * sum(mixers[index].heads for index in chosen))
    return _read(model, batch, layers=chosen, read=_attention).swapaxes(2, 3)


@interruptible
def expert_choices(
    model: Model,
    tokens: Any = None,
    *,
    layers: Sequence[int] | None = None,
    inputs_embeds: Any = None,
    segment_ids: Any = None,
    hooks: Hooks | None = None,
) -> ExpertChoices:
    """Gives the experts that each token is routed to in a mixture-of-experts model, and their weights. It is pure.

    Args:
        model: A `Model` with experts.
        tokens: An integer array `[batch, length]` that is padded on the right, or a list of rows of any lengths.
        layers: Indices of the model's layers, which may count from the end. It is static. The default is every layer
            that has experts.
        inputs_embeds, segment_ids, hooks: They give embeddings in the place of the tokens, pack several sequences into
            a row, and change the layers' outputs, as in `ji.forward`.

    Returns:
        The named pair `ids, weights`, each `[layers, batch, length, top_k]`, with a token's likeliest expert first.
        Padding has the id -1.

    Raises:
        RequestError: A chosen layer has no experts. The message lists those that do.

    Example:
        >>> moe = ji.load("ibm-granite/granite-3.1-1b-a400m-instruct")
        >>> ids, weights = ji.expert_choices(moe, [[5, 6, 7, 8]], layers=[0])
        >>> ids.shape[:3]
        (1, 1, 4)
    """
    batch = checked_sequences(model, tokens, inputs_embeds, segment_ids, hooks)
    chosen = _chosen(layers, [isinstance(each, MoEConfig) for each in model.config.feed_forwards], "experts")
    return _read(model, batch, layers=chosen, read=_experts)


def _chosen(layers: Any, has_it: list[bool], what: str) -> tuple[int, ...]:
    count, possible = len(has_it), [index for index, has in enumerate(has_it) if has]
    if not possible:
        raise RequestError(f"This model has no layer with {what}.")
    if layers is None:
        return tuple(possible)
    indices = bounded_list("layers", layers, MAX_ROWS, "entries") if is_list(layers) else []
    if not indices or not all(map(is_integer, indices)):
        raise RequestError(f"layers={quoted(layers)} must be a list of integers, such as [0, -1]. It is static.")
    for index in indices:
        if not -count <= index < count:
            raise RequestError(f"Layer {quoted(index)} is out of range: it must be from {-count} to {count - 1}.")
        if not has_it[index]:
            raise RequestError(f"Layer {index} has no {what}. These do: {listed(list(map(str, possible)))}.")
    return tuple(int(index) % count for index in indices)


def _check_fits(model: Model, batch: Sequences, bytes_per_token: int) -> None:
    if not is_traced((model, batch)):
        size = batch.tokens.size * bytes_per_token
        check_fits("The result", size, [device_of(model.embedding)], "Choose fewer layers=, or pass fewer tokens.")


@functools.partial(jax.jit, static_argnames=("layers", "read"))
@on_mesh
def _read(model: Model, batch: Sequences, *, layers: tuple[int, ...], read: Reader) -> Any:
    def read_rows(batch: Sequences) -> Any:
        def watch(index: int, layer: Any, x: Residual) -> None:
            ctx = dataclasses.replace(batch.context(model), tokens=batch.tokens)
            if index in sources:
                lent[index] = layer.mixer(ctx.norm_linear(x, layer.mixer_norm, layer.mixer.input)[1], None, ctx)[1]
            if index in layers:
                found[index] = read(layer, x, lent.get(layer.kv_source), ctx)

        def finish(array: jax.Array) -> jax.Array:
            is_ids = jnp.issubdtype(array.dtype, jnp.integer)
            return jnp.where(batch.is_real[..., None], array, NO_EXPERT) if is_ids else batch.finish(model, array)

        found: dict[int, Any] = {}
        lent: dict[int, Lent] = {}
        sources = {layer.kv_source for layer in model.layers}
        found[len(model.layers)] = batch.run(model, watch)
        return [jax.tree.map(finish, found[index]) for index in layers]

    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *by_dp_rank(read_rows, model, batch))


def _stream(layer: Any, x: Residual, lent: Lent, ctx: StepContext) -> jax.Array:
    return x.total()


def _attention(layer: Any, x: Residual, lent: Lent, ctx: StepContext) -> Float[Array, "batch queries heads keys"]:
    return layer.mixer.probabilities(ctx.norm_linear(x, layer.mixer_norm, layer.mixer.input)[1], lent, ctx)


def _experts(layer: Any, x: Residual, lent: Lent, ctx: StepContext) -> ExpertChoices:
    def route(x: Residual, norm: Norm, ctx: StepContext) -> tuple[Residual, jax.Array, ExpertChoices]:
        x, normed = layer.feed_forward.inputs(x, norm, ctx)
        weights, ids = layer.feed_forward.route(normed.reshape(-1, normed.shape[2]), ctx)
        return x, normed, ExpertChoices(*(each.reshape(*normed.shape[:2], -1) for each in (ids, weights)))

    return dataclasses.replace(layer, feed_forward=route, gate=None)(x, lent, ctx)[2]
