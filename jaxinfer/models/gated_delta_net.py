"""Gated DeltaNet, the linear attention of Qwen3.5."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float

from jaxinfer.cache.specs import RecurrentSpec
from jaxinfer.cache.view import LayerCache, prepend_window, store_window
from jaxinfer.kernels import KernelSelectors
from jaxinfer.models.layers import InputProjection, NormConfig, OutputProjection, RMSNorm
from jaxinfer.models.weights import Sections, Site, concatenate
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
        conv = site.tensor("conv1d.weight", sum(channels), 1, self.conv_taps, random_mean=0.25)

        def by_head(parts: list[Any]) -> Sections:
            return Sections.of([part.split(0, split.keys if i < 2 else split.heads) for i, part in enumerate(parts)])

        return GatedDeltaNet(
            input=InputProjection(by_head(self._stored_projections(site))),
            conv=by_head(conv.cut(0, channels)),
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
        return {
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
    conv: Sections  # [channels, 1, taps]
    log_rate: Float[Array, " heads"]
    step_bias: Float[Array, " heads"]
    norm: RMSNorm
    output: OutputProjection
    config: GatedDeltaConfig = struct.field(pytree_node=False)
    split: HeadSplit = struct.field(pytree_node=False)

    def __call__(
        self, x: jax.Array, positions: jax.Array, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        config, heads = self.config, self.split.heads.local
        channels = config.channels(heads, self.split.keys.local)
        sizes = (sum(channels), channels[2], heads, heads)
        unmixed, gate, step_size, strength = lax.split(self.input(x).astype(jnp.float32), sizes, axis=2)
        if cache is None:
            extended = jnp.pad(unmixed, ((0, 0), (config.conv_taps - 1, 0), (0, 0)))
        else:
            extended = prepend_window(unmixed, cache)
        inputs = self._delta_inputs(extended, step_size, strength, real=positions >= 0)

        precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.HIGH
        if cache is None:
            mixed = gated_delta.delta_rule_sequences(inputs, precision=precision)
        elif cache.tiles.chained:
            stored, backend = _stored_states(cache), cache.kernels["gated_delta_chunks"].backend
            mixed, states = gated_delta.delta_rule_chunks(inputs, *stored, precision=precision, backend=backend)
            cache = store_window(extended, cache).updated(states=states)
        else:
            mixed, cache = _step(extended, inputs, cache)
        return self.output(self.norm(mixed).reshape(gate.shape) * jax.nn.silu(gate)), cache

    def commit(self, cache: LayerCache) -> LayerCache:
        """A state cannot be rolled back, so the kept tokens are folded in again from their saved inputs."""
        extended, inputs = cache.pending
        kept = cache.tiles.positions >= 0
        return _step(extended, jax.tree.map(lambda x: jnp.where(kept.T, x.T, 0).T, inputs), cache)[1]

    def _delta_inputs(
        self, extended: jax.Array, step_size: jax.Array, strength: jax.Array, real: jax.Array
    ) -> gated_delta.DeltaInputs:
        config, (tiles, width), conv = self.config, real.shape, self.conv.joined()
        taps = [extended[:, tap : tap + width] * conv[:, 0, tap] for tap in range(config.conv_taps)]
        convolved = jax.nn.silu(sum(taps[1:], taps[0]))
        directions, values = jnp.split(convolved, [2 * self.split.keys.local * config.key_dim], axis=-1)
        directions = self.split.keys_in_use(directions.reshape(tiles, width, 2, -1, config.key_dim), axis=3)
        directions *= lax.rsqrt((directions * directions).sum(axis=-1, keepdims=True) + 1e-6)
        log_decay = -jnp.exp(self.log_rate.astype(jnp.float32)) * jax.nn.softplus(step_size + self.step_bias)
        return gated_delta.DeltaInputs(
            queries=directions[:, :, 0] * config.key_dim**-0.5,
            keys=directions[:, :, 1],
            values=values.reshape(tiles, width, -1, config.value_dim),
            log_decay=jnp.where(real[..., None], log_decay, 0),
            beta=jnp.where(real[..., None], jax.nn.sigmoid(strength), 0),
        )


def _step(extended: jax.Array, inputs: gated_delta.DeltaInputs, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
    tentative, backend = cache.tiles.tentative, cache.kernels["gated_delta_step"].backend
    mixed, states = gated_delta.delta_rule_step(inputs, *_stored_states(cache), store=not tentative, backend=backend)
    cache = cache.updated(states=states)
    return mixed, dataclasses.replace(cache, pending=(extended, inputs)) if tentative else store_window(extended, cache)


def _stored_states(cache: LayerCache) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The pool, each tile's slot, and whether it starts from zero."""
    return cache.pool["states"], cache.table[:, 0], cache.tiles.start == 0
