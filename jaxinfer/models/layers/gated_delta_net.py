"""Gated DeltaNet, the linear attention of Qwen3.5."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float

from jaxinfer.cache.options import StepOptions
from jaxinfer.cache.specs import RecurrentSpec
from jaxinfer.cache.view import LayerCache, kernels_of
from jaxinfer.core.kernel_report import KernelSelectors, backend_of
from jaxinfer.models.layers.linear import InputProjection, NormConfig, OutputProjection, RMSNorm
from jaxinfer.models.layers.recurrent import RecurrentMixer, fold, slide_window, zero_padding
from jaxinfer.models.weights import FusedWeights, WeightScope, concatenate, transposed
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

    def specs(self, layer: WeightScope, norm: NormConfig) -> "GatedDeltaNet":
        scope, split = layer.child("linear_attn"), self._split(layer.mesh)
        channels = self.channels(self.heads, self.key_heads)
        conv = transposed(f"{scope.name}.conv1d.weight", sum(channels), 1, self.conv_taps, random_mean=0.25)

        def by_head(parts: list[Any], axis: int = 0) -> FusedWeights:
            splits = [split.keys] * 2 + [split.heads] * (len(parts) - 2)
            return FusedWeights.of([part.split(axis, each) for part, each in zip(parts, splits, strict=True)], axis)

        return GatedDeltaNet(
            input=InputProjection(by_head(self._stored_projections(scope))),
            conv=by_head(conv.cut(2, channels), axis=2),
            log_rate=scope.tensor("A_log", self.heads, float32=True, random_mean=-2.0).split(0, split.heads),
            step_bias=scope.tensor("dt_bias", self.heads, float32=True).split(0, split.heads),
            norm=NormConfig(norm.eps).specs(scope, "norm", self.value_dim),  # the one norm with no offset
            output=OutputProjection.specs(scope, "out_proj", channels[2], split.heads),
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

    def _stored_projections(self, scope: WeightScope) -> list[Any]:
        """Those of q, k, v, the gate z, the step size a and the strength b."""
        channels = self.channels(self.heads, self.key_heads)

        def projection(name: str, size: int) -> Any:
            return scope.tensor(f"in_proj_{name}.weight", size, scope.hidden_size)

        def interleaved(name: str, sizes: list[int]) -> list[Any]:  # a slice of every section for each key head
            runs = projection(name, sum(sizes)).cut(0, [size // self.key_heads for size in sizes] * self.key_heads)
            return [concatenate(runs[section :: len(sizes)]) for section in range(len(sizes))]

        if scope.has("in_proj_qkvz.weight"):  # Qwen3-Next
            return interleaved("qkvz", [*channels, channels[2]]) + interleaved("ba", [self.heads] * 2)[::-1]
        rest = [projection("z", channels[2]), projection("a", self.heads), projection("b", self.heads)]
        return projection("qkv", sum(channels)).cut(0, channels) + rest


@struct.dataclass
class GatedDeltaNet(RecurrentMixer):
    log_rate: Float[Array, " heads"]
    step_bias: Float[Array, " heads"]
    norm: RMSNorm
    config: GatedDeltaConfig = struct.field(pytree_node=False)

    def mix(
        self, projected: jax.Array, positions: jax.Array, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        if cache is not None and not cache.tiles.chained and cache.kernels["gated_delta_mixer"].backend != "plain":
            return self._mix_in_one_kernel(projected, cache)
        heads = self.split.heads.local
        channels = self.config.channels(heads, self.split.keys.local)
        _, *gates = lax.split(projected, (sum(channels), channels[2], heads, heads), axis=2)
        gate, step_size, strength = (each.astype(jnp.float32) for each in gates)
        log_decay = -jnp.exp(self.log_rate.astype(jnp.float32)) * jax.nn.softplus(step_size + self.step_bias)
        (*directions, values), cache = self._convolve_heads(projected, positions, cache)
        queries, keys = (self.split.keys_in_use(each, axis=2) for each in directions)
        inputs = gated_delta.DeltaInputs(
            queries, keys, values, *zero_padding((log_decay, jax.nn.sigmoid(strength)), positions)
        )
        mixed, cache = fold(inputs, cache, projected.dtype, ("gated_delta_step", "gated_delta_chunks"))
        return self.norm(mixed).reshape(gate.shape) * jax.nn.silu(gate), cache

    def _convolve_heads(
        self, projected: jax.Array, positions: jax.Array, cache: LayerCache | None
    ) -> tuple[tuple[jax.Array, jax.Array, jax.Array], LayerCache | None]:
        """The queries, keys and values, with zeros for padding."""
        config, key_heads, tokens = self.config, self.split.keys.local, positions.shape
        channels = config.channels(self.split.heads.local, key_heads)
        unmixed, backend = projected[..., : sum(channels)], backend_of(kernels_of(cache), "gated_delta_chunks")
        if cache is not None and cache.tiles.chained and backend != "plain" and gated_delta.takes_tiles(projected):
            before, cache = slide_window(unmixed, cache)
            taps, counts = self.conv.joined()[:, 0], cache.tiles.count
            return gated_delta.convolve_tiles(
                projected, before, taps, counts, key_heads=key_heads, backend=backend
            ), cache
        convolved, cache = self.convolve(unmixed, cache)
        directions, values = jnp.split(jax.nn.silu(convolved), [2 * channels[0]], axis=-1)
        directions = directions.reshape(*tokens, 2, key_heads, config.key_dim)
        directions *= lax.rsqrt((directions * directions).sum(axis=-1, keepdims=True) + gated_delta.UNIT_EPS)
        queries, keys = directions[:, :, 0] * config.key_dim**-0.5, directions[:, :, 1]
        return zero_padding((queries, keys, values.reshape(*tokens, -1, config.value_dim)), positions), cache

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
