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
from jaxinfer.cache.view import LayerCache
from jaxinfer.core.kernel_report import KernelSelectors
from jaxinfer.models.layers import fusion
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.fusion import or_fused
from jaxinfer.models.layers.linear import Linear
from jaxinfer.models.layers.norm import NormConfig, RMSNorm
from jaxinfer.models.layers.recurrent import RecurrentMixer, fold, zero_padding
from jaxinfer.models.scope import WeightScope
from jaxinfer.models.weights import transposed
from jaxinfer.parallel.rules import HeadSplit, MeshShape
from kernels_pallas import gated_delta
from kernels_pallas.backend import choose_if_suited


@dataclasses.dataclass(frozen=True)
class GatedDeltaConfig:
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    sigmoid_gate: bool = False  # on its output, in the place of a SiLU

    def channels(self, heads: int, key_heads: int) -> list[int]:
        """The convolution's sections: all queries, then all keys, then all values."""
        return [key_heads * self.key_dim, key_heads * self.key_dim, heads * self.value_dim]

    def specs(self, scope: WeightScope, norm: NormConfig) -> "GatedDeltaNet":
        split, channels = self._split(scope.mesh), self.channels(self.heads, self.key_heads)
        sizes, splits = [*channels, channels[2], self.heads, self.heads], [split.keys] * 2 + [split.heads] * 4
        roles = (f"delta.{part}" for part in ("query", "key", "value", "gate", "step", "strength"))
        sections = {role: (size, by) for role, size, by in zip(roles, sizes, splits, strict=True)}
        conv = transposed(scope.name("delta.conv"), sum(channels), 1, self.conv_taps, random_mean=0.25)
        return GatedDeltaNet(
            input=Linear.from_hidden(scope, sections, groups=self.key_heads),
            conv=conv.in_sections(2, list(sections.values())[:3]),
            log_rate=scope.tensor("delta.log_rate", self.heads, float32=True, random_mean=-2.0).split(0, split.heads),
            step_bias=scope.tensor("delta.step_bias", self.heads, float32=True).split(0, split.heads),
            norm=NormConfig(norm.eps).specs(scope, "delta.norm", self.value_dim),  # the one norm with no offset
            output=Linear.to_hidden(scope, "delta.output", channels[2], split.heads),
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
        groups: Any = {"group": split.local_group, "whole_groups": split.uses_all_its_keys}
        select_mixer = functools.partial(gated_delta.select_mixer, **sizes, **groups)
        if self.sigmoid_gate:
            obstacle = "the kernel's output gate is a SiLU, and the model's is a sigmoid"
            select_mixer = functools.partial(choose_if_suited, "gated_delta_mixer", shape_obstacle=obstacle)
        return {
            "gated_delta_mixer": select_mixer,
            "gated_delta_step": functools.partial(gated_delta.select, **sizes),
            "gated_delta_chunks": functools.partial(gated_delta.select_chunks, dtype=options.dtype, **sizes),
        }

    def _split(self, mesh: MeshShape) -> HeadSplit:
        return mesh.split_heads("recurrent heads", self.heads, self.key_heads)


@struct.dataclass
class GatedDeltaNet(RecurrentMixer):
    op = "gated_delta_mixer"

    log_rate: Float[Array, " heads"]
    step_bias: Float[Array, " heads"]
    norm: RMSNorm
    config: GatedDeltaConfig = struct.field(pytree_node=False)

    commit = or_fused(fusion.delta_commit)(RecurrentMixer.commit)

    @or_fused(fusion.delta_mixer)
    def mix(self, projected: jax.Array, cache: LayerCache | None, ctx: StepContext) -> tuple[jax.Array, Any]:
        heads = self.split.heads.local
        step_size, strength = jnp.split(projected[..., -2 * heads :].astype(jnp.float32), 2, axis=2)
        log_decay = -jnp.exp(self.log_rate.astype(jnp.float32)) * jax.nn.softplus(step_size + self.step_bias)
        (*directions, values), cache = self._convolve_heads(projected, cache, ctx)
        queries, keys = (self.split.keys_in_use(each, axis=2) for each in directions)
        rates = zero_padding((log_decay, jax.nn.sigmoid(strength)), ctx.positions)
        inputs = gated_delta.DeltaInputs(queries, keys, values, *rates)
        mixed, cache = fold(inputs, cache, ctx, ("gated_delta_step", "gated_delta_chunks"))
        return self._gated_norm(mixed, projected, ctx), cache

    @or_fused(fusion.delta_norm)
    def _gated_norm(self, mixed: jax.Array, projected: jax.Array, ctx: StepContext) -> jax.Array:
        heads, size = mixed.shape[2:]
        gate = projected[..., -heads * (size + 2) : -2 * heads].astype(jnp.float32)
        activation = jax.nn.sigmoid if self.config.sigmoid_gate else jax.nn.silu
        return self.norm(mixed).reshape(gate.shape) * activation(gate)

    @or_fused(fusion.delta_convolution)
    def _convolve_heads(self, projected: jax.Array, cache: LayerCache | None, ctx: StepContext) -> tuple[Any, Any]:
        """The queries, keys and values, with zeros for padding."""
        config, key_heads, tokens = self.config, self.split.keys.local, ctx.positions.shape
        channels = config.channels(self.split.heads.local, key_heads)
        convolved, cache = self.convolve(projected[..., : sum(channels)], cache, ctx)
        directions, values = jnp.split(jax.nn.silu(convolved), [2 * channels[0]], axis=-1)
        directions = directions.reshape(*tokens, 2, key_heads, config.key_dim)
        directions *= lax.rsqrt((directions * directions).sum(axis=-1, keepdims=True) + gated_delta.UNIT_EPS)
        queries, keys = directions[:, :, 0] * config.key_dim**-0.5, directions[:, :, 1]
        return zero_padding((queries, keys, values.reshape(*tokens, -1, config.value_dim)), ctx.positions), cache
