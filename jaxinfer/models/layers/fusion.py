"""Kernels that do several steps of a layer at once.

A layer's method is its mathematics. `or_fused` names the function here that may stand in for it: that takes the same
arguments, and returns the same result, or None where its kernel does not apply.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.cache.view import LayerCache
from jaxinfer.models.layers.linear import Linear
from jaxinfer.models.layers.norm import Norm, Residual, RMSNorm
from jaxinfer.models.layers.prefetch import upcoming
from kernels_pallas import add_norm, gated_delta, mamba2, paged_attention, projection, routing
from kernels_pallas.backend import Backend
from kernels_pallas.grouped_matmul.batched import MIN_HEIGHT
from kernels_pallas.numerics import GATES, on_accelerator
from kernels_pallas.quantized import api as quantized

if TYPE_CHECKING:
    from jaxinfer.models.layers.attention import Attention
    from jaxinfer.models.layers.context import StepContext
    from jaxinfer.models.layers.gated_delta_net import GatedDeltaNet
    from jaxinfer.models.layers.latent_attention import LatentAttention
    from jaxinfer.models.layers.mamba2 import Mamba2
    from jaxinfer.models.layers.mlp import MLP
    from jaxinfer.models.layers.moe import MoE

Method = TypeVar("Method", bound=Callable[..., Any])


def or_fused(fused: Callable[..., Any]) -> Callable[[Method], Method]:
    def decorate(plain: Method) -> Method:
        @functools.wraps(plain)
        def method(*arguments: Any) -> Any:
            result = fused(*arguments)
            return plain(*arguments) if result is None else result

        return cast(Method, method)

    return decorate


def gated_linear(ctx: StepContext, x: jax.Array, linear: Linear, activation: str) -> jax.Array | None:
    if activation not in GATES or not linear.is_bare:
        return None
    return linear(x, ctx.dtype, ctx.backend, gated=True, activation=activation)


def norm_linear(ctx: StepContext, x: Residual, norm: Norm, linear: Linear, activation: str | None = None) -> Any:
    weight, backend, gated = linear.matrices, ctx.backend(linear.op), activation is not None
    suits = linear.is_bare and activation in GATES if gated else linear.is_product
    suits &= projection.takes_norm(x.stream, weight, gated, backend)
    if not suits or not isinstance(norm, RMSNorm) or "plain" in (backend, ctx.backend("add_norm")):
        return None
    first = projection.AddNorm(x.update, norm.weight, x.factor, norm.config.eps, norm.config.offset)
    options = {"gated": gated, "activation": activation or "silu", "upcoming": upcoming(ctx, linear)}
    stream, projected = projection.add_norm_linear(x.stream, first, weight, linear.biases, **options, backend=backend)
    return Residual(stream, x.factor), projected


def post_norm(ctx: StepContext, update: jax.Array, norm: Norm) -> jax.Array | None:
    if not isinstance(norm, RMSNorm) or (backend := ctx.backend("add_norm")) == "plain":
        return None
    return add_norm.norm(update, norm.weight, **dataclasses.asdict(norm.config), backend=backend)


def fp8_mlp(mlp: MLP, x: Residual, norm: Norm, ctx: StepContext) -> Any:
    backend, matrices = ctx.backend("fp8_products"), mlp.gate_up.matrices + mlp.down.matrices
    is_whole = mlp.gate_up.is_bare and mlp.down.is_bare and len(matrices) == 2 and not mlp.down.has_split_inputs
    if (
        backend == "plain"
        or not is_whole
        or (mlp.activation, mlp.gated) != ("silu", True)
        or not quantized.takes_fp8_mlp(ctx.positions.size, *matrices)
    ):
        return None
    x, normed = ctx.norm(x, norm)
    return x, quantized.fp8_mlp(normed, *matrices, backend=backend), None


def attention_inputs(attention: Attention, projected: jax.Array, cache: LayerCache, ctx: StepContext) -> Any:
    backend = ctx.backend("attention_inputs")
    if backend == "plain" or (backend == "interpret" and ctx.tiles.chained):  # a prompt's blocks would take it minutes
        return None
    most = paged_attention.MAX_JOINT_NORM_TOKENS if attention.config.joint_norm else paged_attention.MAX_PREPARED_TOKENS
    if ctx.positions.size > most:
        return None
    norms, options = None, dict[str, Any](heads=attention.heads.local, backend=backend)
    options |= {"sections": attention.config.sections, "value_norm": attention.config.value_norm}
    if attention.query_norm:
        norms = paged_attention.HeadNorms(attention.query_norm.weight, attention.key_norm and attention.key_norm.weight)
        options |= dataclasses.asdict(attention.query_norm.config)
    turn, pages = attention.config.rotary.turn(ctx.positions), cache.pool["pages"]
    return paged_attention.prepare_heads(projected, norms, turn, pages, cache.table, ctx.positions, **options)


def latent_inputs(attention: LatentAttention, projected: jax.Array, cache: LayerCache, ctx: StepContext) -> Any:
    backend, up, config = ctx.backend("attention_inputs"), attention.up, attention.config
    is_few = ctx.positions.size * attention.heads.local <= paged_attention.MAX_LATENT_QUERIES
    if backend == "plain" or not is_few or not up.is_bare or up.op != "projection":
        return None
    return paged_attention.prepare_latents(
        attention.project_queries(projected, ctx),
        projected,
        paged_attention.LatentWeights(attention.latent_norm.weight, *up.matrices),
        config.rotary.turn(ctx.positions),
        *(cache.pool["pages"], cache.table, ctx.positions),
        eps=attention.latent_norm.config.eps,
        interleaved=config.interleaved,
        backend=backend,
    )


def latent_queries(attention: LatentAttention, projected: jax.Array, ctx: StepContext) -> jax.Array | None:
    """The queries' latent is the first of the columns, so the projection that norms it needs no slice."""
    if not (up := attention.query_up) or up.op != "projection" or projected.shape[-1] % 64:
        return None
    result = norm_linear(ctx, Residual(projected, 0.0, projected), attention.query_norm, up)
    return result and result[1].reshape(*projected.shape[:2], -1, attention.config.head_dim)


def latent_values(attention: LatentAttention, mixed: jax.Array, ctx: StepContext) -> jax.Array | None:
    """For one token. Each run of 64 rows of `up` counts as an expert, and a head chooses those of its values."""
    config, up, heads = attention.config, attention.up, attention.heads.local
    suits = (
        up.is_bare and up.op == "projection" and math.gcd(config.content_dim, config.value_dim, config.rank) % 64 == 0
    )
    if not suits or ctx.positions.size > 1 or not projection.suits(backend := ctx.backend(up.op), up.matrices, 1):
        return None
    runs = up.matrices[0].reshape(-1, 64, config.rank)
    chosen = np.arange(len(runs), dtype=np.int32).reshape(heads, -1)[:, config.content_dim // 64 :]
    values = projection.linear_by_expert(
        mixed.reshape(heads, 1, -1), runs, chosen, upcoming=upcoming(ctx, up), backend=backend
    )
    return values.reshape(1, 1, heads, -1)


def delta_mixer(
    mixer: GatedDeltaNet, projected: jax.Array, cache: LayerCache | None, ctx: StepContext, emit: bool = True
) -> Any:
    if cache is None or ctx.tiles.chained or (backend := ctx.backend(mixer.op)) == "plain":
        return None
    vectors = (each.astype(jnp.float32) for each in (mixer.log_rate, mixer.step_bias, mixer.norm.weight))
    weights = gated_delta.MixerWeights(mixer.conv.joined()[:, 0], *vectors)
    options = {"eps": mixer.norm.config.eps, "emit": emit, "backend": backend}
    return _mix_tokens(gated_delta.mix_tokens, projected, weights, cache, ctx, **options)


def delta_commit(mixer: GatedDeltaNet, cache: LayerCache, ctx: StepContext) -> LayerCache | None:
    result = delta_mixer(mixer, cache.pending, cache, ctx, emit=False)
    return result and result[1]


def _mix_tokens(
    kernel: Callable[..., Any], projected: jax.Array, weights: Any, cache: LayerCache, ctx: StepContext, **options: Any
) -> tuple[jax.Array, LayerCache]:
    mixed, states, windows, journal = kernel(
        projected,
        weights,
        cache.pool["states"],
        cache.pool["windows"],
        gated_delta.DecodeRows(cache.table[:, 0], ctx.tiles.start, ctx.tiles.count),
        cache.pending if isinstance(cache.pending, gated_delta.Journal) else None,
        store=not ctx.tiles.tentative,
        **options,
    )
    return mixed, dataclasses.replace(cache.updated(states=states, windows=windows), pending=journal)


def delta_convolution(mixer: GatedDeltaNet, projected: jax.Array, cache: LayerCache | None, ctx: StepContext) -> Any:
    if cache is None or (backend := _around_delta_prefill(projected, ctx)) == "plain":
        return None
    taps, key_heads = mixer.conv.joined()[:, 0], mixer.split.keys.local
    before, cache = mixer.slide_window(projected[..., : taps.shape[1]], cache, ctx.tiles)
    heads = gated_delta.convolve_tiles(projected, before, taps, ctx.tiles.count, key_heads=key_heads, backend=backend)
    return heads, cache


def delta_norm(mixer: GatedDeltaNet, mixed: jax.Array, projected: jax.Array, ctx: StepContext) -> jax.Array | None:
    if mixer.config.sigmoid_gate or (backend := _around_delta_prefill(projected, ctx)) == "plain":
        return None
    return gated_delta.norm_tiles(mixed, projected, mixer.norm.weight, eps=mixer.norm.config.eps, backend=backend)


def _around_delta_prefill(projected: jax.Array, ctx: StepContext) -> Backend:
    suits = ctx.tiles is not None and ctx.tiles.chained and gated_delta.takes_tiles(projected)
    return ctx.backend("gated_delta_chunks") if suits else "plain"


def mamba2_mixer(mixer: Mamba2, projected: jax.Array, cache: LayerCache | None, ctx: StepContext) -> Any:
    if cache is None or ctx.tiles.chained or (backend := ctx.backend(mixer.op)) == "plain":
        return None
    vectors = (each.astype(jnp.float32) for each in (mixer.log_rate, mixer.step_bias, mixer.skip, mixer.norm))
    bias = None if mixer.conv_bias is None else mixer.conv_bias.joined()
    has_whole_norms = mixer.split.heads.ways == mixer.split.keys.ways
    weights = mamba2.MixerWeights(mixer.conv.joined()[:, 0], bias, *vectors)
    options = {"step_limits": mixer.config.step_limits, "eps": mixer.eps if has_whole_norms else None}
    mixed, cache = _mix_tokens(mamba2.mix_tokens, projected, weights, cache, ctx, **options, backend=backend)
    return mixed if has_whole_norms else mixer.normalise(mixed), cache


def norm_and_router(moe: MoE, x: Residual, norm: Norm, ctx: StepContext) -> Any:
    router, backend = moe.router, ctx.backend("add_norm")
    few = not moe.experts.axes and ctx.positions.size * moe.config.num_experts <= add_norm.MAX_LOGITS
    suits = isinstance(norm, RMSNorm) and router.is_product and router.op == "projection"
    if not few or not suits or "plain" in (backend, ctx.backend("routing")):
        return None
    options = dataclasses.asdict(cast(RMSNorm, norm).config) | {"factor": x.factor, "backend": backend}
    stream, normed, logits = add_norm.add_norm_logits(
        x.stream, x.update, cast(RMSNorm, norm).weight, *router.matrices, router.biases, **options
    )
    return Residual(stream, x.factor), *moe.mix_chosen(normed, *moe.choose(logits, ctx), ctx)


def choose_experts(moe: MoE, logits: jax.Array, ctx: StepContext) -> Any:
    if (backend := ctx.backend("routing")) == "plain" or len(logits) > routing.MAX_TOKENS:
        return None
    router: Any = moe.config.router
    options = {"renormalise": router.renormalise, "scale": getattr(router, "scale", 1.0), "backend": backend}
    return routing.route(logits, moe.correction, top_k=moe.config.top_k, **options)


def few_experts(
    moe: MoE, tokens: jax.Array, weights: jax.Array, ids: jax.Array, real: jax.Array, ctx: StepContext
) -> Any:
    """A few tokens seldom share an expert, and sorting them would cost more than their products."""
    config, linears = moe.config, (moe.gate_up, moe.down)
    few = not moe.experts.axes and ids.size <= max(config.top_k, config.num_experts // 2)
    if not few or not all(_takes_choices(each, ctx) for each in linears):
        return None
    if config.gated and config.activation in GATES and moe.gate_up.is_bare:
        units = moe.gate_up.by_choice(tokens[:, None], ids, ctx.backend, gated=True, activation=config.activation)
    else:
        units = config.activate(moe.gate_up.by_choice(tokens[:, None], ids, ctx.backend))
    outputs = moe.down.by_choice(units, ids, ctx.backend, upcoming=upcoming(ctx, moe.down))
    return jnp.where(real, (weights[..., None] * outputs).sum(axis=1), 0), _load(moe, ids, real)


def all_experts(
    moe: MoE, tokens: jax.Array, weights: jax.Array, ids: jax.Array, real: jax.Array, ctx: StepContext
) -> Any:
    """Without a kernel, a batch reads every expert anyway. Giving them all every token then spares the sorting."""
    linears = moe.gate_up, moe.down
    is_batch = not moe.experts.axes and moe.config.num_experts // 2 < ids.size and len(tokens) <= MIN_HEIGHT
    is_plain = ctx.backend("grouped_matmul") == "plain" and all(each.op == "projection" for each in linears)
    # In a gradient, which has no report, an overflow in an expert that nobody chose would still count.
    if not (on_accelerator() and is_batch and is_plain) or ctx.kernels is None:
        return None
    outputs = moe.down.by_every_expert(moe.config.activate(moe.gate_up.by_every_expert(tokens)))
    chosen = outputs.at[ids, jnp.arange(len(ids))[:, None]].get(mode="clip")
    return jnp.where(real, (weights[..., None] * chosen).sum(axis=1), 0), _load(moe, ids, real)


def _takes_choices(linear: Linear, ctx: StepContext) -> bool:
    """Beside Hopper's kernel, even a matrix that it does not fit is quicker unsorted."""
    backend = ctx.backend(linear.op)
    has_kernel = backend in projection.HOPPER or projection.suits(backend, linear.matrices, 1)
    return has_kernel and len(linear.matrices) == 1 and linear.is_product


def experts_with_shared(moe: MoE, x: jax.Array, weights: jax.Array, ids: jax.Array, ctx: StepContext) -> Any:
    """For one token, a shared expert of the others' size is one more choice in their two launches."""
    config, shared, backend = moe.config, moe.shared, ctx.backend("projection")
    if not shared or ctx.positions.size > 1:
        return None
    linears = [moe.gate_up, moe.down, shared.gate_up, shared.down, *filter(None, [moe.shared_gate])]
    is_alike = config.shared_size == config.size and not config.latent_size and config.gated
    is_whole = not moe.experts.axes and not moe.units.axes and not shared.down.has_split_inputs
    is_plain = all(each.is_bare and each.op == "projection" for each in linears) and config.activation in GATES
    has_kernel = all(projection.suits(backend, each.matrices, 1) for each in (moe.gate_up, moe.down))
    if not (is_alike and is_whole and is_plain and has_kernel):
        return None
    gate, load = {"gated": True, "activation": config.activation}, _load(moe, ids, ctx.positions >= 0)
    units = moe.gate_up.by_choice(x, ids, ctx.backend, shared=shared.gate_up.matrices[0], **gate)
    after = upcoming(ctx, moe.down)
    if projection.takes_mix(down := moe.down.matrices[0], units.shape[1], backend):
        own_gate = (x[:, 0], moe.shared_gate.matrices[0][0]) if moe.shared_gate else None
        last = projection.SharedExpert(shared.down.matrices[0], own_gate)
        return projection.mix_experts(units, down, ids, weights, last, upcoming=after, backend=backend)[None], load
    outputs = moe.down.by_choice(units, ids, ctx.backend, shared=shared.down.matrices[0], upcoming=after)
    routed = (weights[..., None] * outputs[:, :-1]).sum(axis=1, keepdims=True)
    return (routed + moe.shared_weight(x, ctx) * outputs[:, -1:]).astype(x.dtype), load


def _load(moe: MoE, ids: jax.Array, real: jax.Array) -> jax.Array:
    return (real[..., None] & (ids[..., None] == jnp.arange(moe.config.num_experts))).sum((0, 1), dtype=jnp.int32)
