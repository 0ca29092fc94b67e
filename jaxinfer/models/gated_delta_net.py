"""Gated DeltaNet, the linear attention of Qwen3.5."""

import dataclasses
import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float

from jaxinfer.cache.specs import RecurrentSpec
from jaxinfer.cache.view import LayerCache, kernels_of, prepend_window, store_window
from jaxinfer.kernels import KernelSelectors
from jaxinfer.models.layers import InputProjection, NormConfig, OutputProjection, RMSNorm
from jaxinfer.models.weights import Sections, Site, concatenate, transposed
from jaxinfer.options import StepOptions
from jaxinfer.parallel.rules import HeadSplit, MeshShape
from kernels_pallas import gated_delta


@dataclasses.dataclass(frozen=True)
class GatedDeltaConfig:
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int

    def channels(self, heads: int, key_heads: int) -> list[int]:
        """The convolution's sections: all queries, then all keys, then all values."""
        return [key_heads * self.key_dim, key_heads * self.key_dim, heads * self.value_dim]

    def specs(self, layer: Site, norm: NormConfig) -> "GatedDeltaNet":
        site, split = layer.child("linear_attn"), self._split(layer.mesh)
        channels = self.channels(self.heads, self.key_heads)
        conv = transposed(f"{site.name}.conv1d.weight", sum(channels), 1, self.conv_taps, random_mean=0.25)

        def by_head(parts: list[Any], axis: int = 0) -> Sections:
            splits = [split.keys] * 2 + [split.heads] * (len(parts) - 2)
            return Sections.of([part.split(axis, each) for part, each in zip(parts, splits, strict=True)], axis)

        return GatedDeltaNet(
            input=InputProjection(by_head(self._stored_projections(site))),
            conv=by_head(conv.cut(2, channels), axis=2),
            log_rate=site.tensor("A_log", self.heads, float32=True, random_mean=-2.0).split(0, split.heads),
            step_bias=site.tensor("dt_bias", self.heads, float32=True).split(0, split.heads),
            norm=NormConfig(norm.eps).specs(site, "norm", self.value_dim),  # the one norm with no offset
            output=OutputProjection.specs(site, "out_proj", channels[2], split.heads),
            config=self,
            split=split,
        )

    def cache_spec(self, options: StepOptions) -> RecurrentSpec:
        split = self._split(options.mesh)
        window = (self.conv_taps - 1, sum(self.channels(split.heads.local, split.keys.local)))
        return RecurrentSpec(split.heads, (self.value_dim, self.key_dim), window)

    def kernel_selectors(self, options: StepOptions) -> KernelSelectors:
        sizes: dict[str, Any] = {"key_dim": self.key_dim, "value_dim": self.value_dim}
        split = self._split(options.mesh)
        groups: Any = {
            "group": split.heads.local // split.local_keys,
            "whole_groups": split.local_keys == split.keys.local,
        }
        return {
            "gated_delta_mixer": functools.partial(gated_delta.select_mixer, **sizes, **groups),
            "gated_delta_step": functools.partial(gated_delta.select, **sizes),
            "gated_delta_chunks": functools.partial(gated_delta.select_chunks, dtype=options.dtype, **sizes),
        }

    def _split(self, mesh: MeshShape) -> HeadSplit:
        return mesh.split_heads("recurrent heads", self.heads, self.key_heads)

    def _stored_projections(self, site: Site) -> list[Any]:
        """Those of q, k, v, the gate z, the step size a and the strength b."""
        channels = self.channels(self.heads, self.key_heads)

        def projection(name: str, size: int) -> Any:
            return site.tensor(f"in_proj_{name}.weight", size, site.hidden_size)

        def interleaved(name: str, sizes: list[int]) -> list[Any]:  # a slice of every section for each key head
            runs = projection(name, sum(sizes)).cut(0, [size // self.key_heads for size in sizes] * self.key_heads)
            return [concatenate(runs[section :: len(sizes)]) for section in range(len(sizes))]

        if site.has("in_proj_qkvz.weight"):  # Qwen3-Next
            return interleaved("qkvz", [*channels, channels[2]]) + interleaved("ba", [self.heads] * 2)[::-1]
        rest = [projection("z", channels[2]), projection("a", self.heads), projection("b", self.heads)]
        return projection("qkv", sum(channels)).cut(0, channels) + rest


@struct.dataclass
class GatedDeltaNet:
    input: InputProjection
    conv: Sections  # [taps, 1, channels]
    log_rate: Float[Array, " heads"]
    step_bias: Float[Array, " heads"]
    norm: RMSNorm
    output: OutputProjection
    config: GatedDeltaConfig = struct.field(pytree_node=False)
    split: HeadSplit = struct.field(pytree_node=False)

    def __call__(
        self, x: jax.Array, positions: jax.Array, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        kernels, projected = kernels_of(cache), self.input(x, kernels_of(cache))
        mixed, cache = self._mix(projected, positions, cache)
        if cache is not None and cache.tiles.tentative:
            cache = dataclasses.replace(cache, pending=projected)
        return self.output(mixed, kernels), cache

    def commit(self, cache: LayerCache) -> LayerCache:
        """A state cannot be rolled back, so the kept tokens are folded in again from their saved projections."""
        _, committed = self._mix(cache.pending, cache.tiles.positions, cache)
        return cast(LayerCache, committed)

    def _mix(
        self, projected: jax.Array, positions: jax.Array, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        """All that lies between the two projections."""
        if cache is not None and not cache.tiles.chained and cache.kernels["gated_delta_mixer"].backend != "plain":
            return self._mix_in_one_kernel(projected, cache)
        config, heads = self.config, self.split.heads.local
        channels = config.channels(heads, self.split.keys.local)
        unmixed, *gates = lax.split(projected, (sum(channels), channels[2], heads, heads), axis=2)
        gate, step_size, strength = (each.astype(jnp.float32) for each in gates)
        if cache is None:
            extended = jnp.pad(unmixed, ((0, 0), (config.conv_taps - 1, 0), (0, 0)))
        else:
            extended = prepend_window(unmixed, cache)
        inputs = self._delta_inputs(extended, step_size, strength, real=positions >= 0)

        precision = lax.Precision.HIGHEST if projected.dtype == jnp.float32 else lax.Precision.HIGH
        if cache is None:
            mixed = gated_delta.delta_rule_sequences(inputs, precision=precision)
        else:
            mixed, states = _fold(inputs, cache, precision)
            cache = (cache if cache.tiles.tentative else store_window(extended, cache)).updated(states=states)
        return self.norm(mixed).reshape(gate.shape) * jax.nn.silu(gate), cache

    def _mix_in_one_kernel(self, projected: jax.Array, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        tiles, vectors = cache.tiles, (self.log_rate, self.step_bias, self.norm.weight)
        mixed, states, windows = gated_delta.mix_tokens(
            projected,
            gated_delta.MixerWeights(self.conv.joined()[:, 0], *(each.astype(jnp.float32) for each in vectors)),
            cache.pool["states"],
            cache.pool["windows"],
            gated_delta.DecodeRows(cache.table[:, 0], tiles.start, tiles.count),
            eps=self.norm.config.eps,
            store=not tiles.tentative,
            backend=cache.kernels["gated_delta_mixer"].backend,
        )
        return mixed, cache.updated(states=states, windows=windows)

    def _delta_inputs(
        self, extended: jax.Array, step_size: jax.Array, strength: jax.Array, real: jax.Array
    ) -> gated_delta.DeltaInputs:
        config, (tiles, width), conv = self.config, real.shape, self.conv.joined().astype(jnp.float32)
        taps = [extended[:, tap : tap + width] * conv[tap, 0] for tap in range(config.conv_taps)]
        convolved = jax.nn.silu(sum(taps[1:], taps[0]))
        directions, values = jnp.split(convolved, [2 * self.split.keys.local * config.key_dim], axis=-1)
        directions = self.split.keys_in_use(directions.reshape(tiles, width, 2, -1, config.key_dim), axis=3)
        directions *= lax.rsqrt((directions * directions).sum(axis=-1, keepdims=True) + gated_delta.UNIT_EPS)
        log_decay = -jnp.exp(self.log_rate.astype(jnp.float32)) * jax.nn.softplus(step_size + self.step_bias)
        # Padding is zeroed, not only gated off: a rejected draft may have been NaN.
        return gated_delta.DeltaInputs(
            queries=directions[:, :, 0] * config.key_dim**-0.5,
            keys=jnp.where(real[..., None, None], directions[:, :, 1], 0),
            values=jnp.where(real[..., None], values, 0).reshape(tiles, width, -1, config.value_dim),
            log_decay=jnp.where(real[..., None], log_decay, 0),
            beta=jnp.where(real[..., None], jax.nn.sigmoid(strength), 0),
        )


def _fold(inputs: gated_delta.DeltaInputs, cache: LayerCache, precision: lax.Precision) -> tuple[jax.Array, jax.Array]:
    tiles, kernels = cache.tiles, cache.kernels
    stored = cache.pool["states"], cache.table[:, 0], tiles.start == 0
    if tiles.chained:
        backend = kernels["gated_delta_chunks"].backend
        return gated_delta.delta_rule_chunks(inputs, *stored, precision=precision, backend=backend)
    backend = kernels["gated_delta_step"].backend
    return gated_delta.delta_rule_step(inputs, *stored, store=not tiles.tentative, backend=backend)
