"""Gated DeltaNet, the linear attention of Qwen3.5."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float

from jaxinfer.cache.specs import CacheOptions, RecurrentSpec
from jaxinfer.cache.view import LayerCache, slide_window
from jaxinfer.models.layers import Linear, NormConfig, RMSNorm
from jaxinfer.models.weights import tensor
from kernels_pallas import gated_delta
from kernels_pallas.backend import Choice


@dataclasses.dataclass(frozen=True)
class GatedDeltaConfig:
    kernel_op: ClassVar[str] = "gated_delta_step"
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int

    @property
    def value_size(self) -> int:
        return self.heads * self.value_dim

    @property
    def conv_channels(self) -> int:
        """All queries, then all keys, then all values."""
        return 2 * self.key_heads * self.key_dim + self.value_size

    def specs(self, layer: str, hidden_size: int, norm: NormConfig) -> "GatedDeltaNet":
        name = f"{layer}.linear_attn"
        sizes = {"qkv": self.conv_channels, "z": self.value_size, "a": self.heads, "b": self.heads}
        return GatedDeltaNet(
            input=Linear.specs({f"{name}.in_proj_{part}": size for part, size in sizes.items()}, hidden_size),
            conv=tensor(f"{name}.conv1d.weight", self.conv_channels, 1, self.conv_taps, random_mean=0.25),
            log_rate=tensor(f"{name}.A_log", self.heads, float32=True, random_mean=-2.0),
            step_bias=tensor(f"{name}.dt_bias", self.heads, float32=True),
            norm=NormConfig(norm.eps).specs(f"{name}.norm", self.value_dim),  # the one norm with no offset
            output=Linear.specs({f"{name}.out_proj": hidden_size}, self.value_size),
            config=self,
        )

    def cache_spec(self, options: CacheOptions) -> RecurrentSpec:
        return RecurrentSpec((self.heads, self.value_dim, self.key_dim), (self.conv_taps - 1, self.conv_channels))

    def select_kernel(self, request: str, device: Any, options: CacheOptions) -> Choice:
        return gated_delta.select(request, device, key_dim=self.key_dim, value_dim=self.value_dim)


@struct.dataclass
class GatedDeltaNet:
    input: Linear
    conv: Float[Array, "channels 1 taps"]
    log_rate: Float[Array, " heads"]
    step_bias: Float[Array, " heads"]
    norm: RMSNorm
    output: Linear
    config: GatedDeltaConfig = struct.field(pytree_node=False)

    def __call__(
        self, x: jax.Array, positions: jax.Array, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        config = self.config
        sizes = (config.conv_channels, config.value_size, config.heads, config.heads)
        unmixed, gate, step_size, strength = lax.split(self.input(x).astype(jnp.float32), sizes, axis=2)
        if cache is None:
            extended = jnp.pad(unmixed, ((0, 0), (config.conv_taps - 1, 0), (0, 0)))
        else:
            extended, cache = slide_window(unmixed, cache)
        inputs = self._delta_inputs(extended, step_size, strength, real=positions >= 0)

        precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.HIGH
        if cache is None:
            mixed = gated_delta.delta_rule_sequences(inputs, precision=precision)
        else:
            mixed, cache = _fold_into_cache(inputs, cache, precision)
        return self.output(self.norm(mixed).reshape(gate.shape) * jax.nn.silu(gate)), cache

    def _delta_inputs(
        self, extended: jax.Array, step_size: jax.Array, strength: jax.Array, real: jax.Array
    ) -> gated_delta.DeltaInputs:
        config, (tiles, width) = self.config, real.shape
        taps = [extended[:, tap : tap + width] * self.conv[:, 0, tap] for tap in range(config.conv_taps)]
        convolved = jax.nn.silu(sum(taps[1:], taps[0]))
        directions, values = jnp.split(convolved, [config.conv_channels - config.value_size], axis=-1)
        directions = directions.reshape(tiles, width, 2, config.key_heads, config.key_dim)
        directions *= lax.rsqrt((directions * directions).sum(axis=-1, keepdims=True) + 1e-6)
        log_decay = -jnp.exp(self.log_rate.astype(jnp.float32)) * jax.nn.softplus(step_size + self.step_bias)
        return gated_delta.DeltaInputs(
            queries=directions[:, :, 0] * config.key_dim**-0.5,
            keys=directions[:, :, 1],
            values=values.reshape(tiles, width, config.heads, config.value_dim),
            log_decay=jnp.where(real[..., None], log_decay, 0),
            beta=jnp.where(real[..., None], jax.nn.sigmoid(strength), 0),
        )


def _fold_into_cache(
    inputs: gated_delta.DeltaInputs, cache: LayerCache, precision: lax.Precision
) -> tuple[jax.Array, LayerCache]:
    place = (cache.pool["states"], cache.table[:, 0], cache.tiles.start == 0)
    if cache.tiles.chained or cache.tiles.width > 1:
        mixed, states = gated_delta.delta_rule_chunks(inputs, *place, precision=precision)
        return mixed, cache.updated(states=states)
    backend = cache.kernels[GatedDeltaConfig.kernel_op].backend
    mixed, states = gated_delta.delta_rule_step(jax.tree.map(lambda x: x[:, 0], inputs), *place, backend=backend)
    return mixed[:, None], cache.updated(states=states)
