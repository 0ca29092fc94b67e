"""Mamba2. Its recurrence is the gated delta rule without the correction: C is the query, B the key, and x the value."""

import dataclasses
import functools
import math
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
from jaxinfer.models.layers.norm import NormConfig
from jaxinfer.models.layers.recurrent import RecurrentMixer, fold, zero_padding
from jaxinfer.models.scope import WeightScope
from jaxinfer.models.weights import FusedWeights, transposed
from jaxinfer.parallel.rules import HeadSplit, MeshShape, Split
from kernels_pallas import gated_delta, mamba2
from kernels_pallas.backend import choose_if_suited

OP = "mamba2_scan"


@dataclasses.dataclass(frozen=True)
class Mamba2Config:
    heads: int
    groups: int  # of heads that share B, C and a norm
    head_dim: int
    state_dim: int
    conv_taps: int
    conv_bias: bool = True
    projection_bias: bool = False
    step_limits: tuple[float, float] = (0.0, math.inf)

    def channels(self, heads: int, groups: int) -> list[int]:
        """The convolution's sections: x, then B, then C."""
        return [heads * self.head_dim, groups * self.state_dim, groups * self.state_dim]

    def specs(self, scope: WeightScope, norm: NormConfig) -> "Mamba2":
        split, channels = self._split(scope.mesh), self.channels(self.heads, self.groups)
        convolved = list(zip(channels, (split.heads, split.keys, split.keys), strict=True))
        projected = [convolved[0], *convolved, (self.heads, split.heads)]  # the gate, then those, then the step size

        def bias(role: str, sections: list[tuple[int, Split]]) -> FusedWeights:
            return scope.tensor(role, sum(size for size, _ in sections), bias=True).in_sections(0, sections)

        def by_head(role: str, size: int = self.heads, random_mean: float = 0.0) -> Any:
            return scope.tensor(role, size, float32=True, random_mean=random_mean).split(0, split.heads)

        weight = scope.tensor("mamba.input", sum(size for size, _ in projected), scope.hidden_size)
        conv = transposed(scope.name("mamba.conv"), sum(channels), 1, self.conv_taps, random_mean=0.25)
        return Mamba2(
            input=Linear(
                weight.in_sections(0, projected), bias("mamba.input", projected) if self.projection_bias else None
            ),
            conv=conv.in_sections(2, convolved),
            conv_bias=bias("mamba.conv", convolved) if self.conv_bias else None,
            log_rate=by_head("mamba.log_rate", random_mean=-2.0),
            step_bias=by_head("mamba.step_bias"),
            skip=by_head("mamba.skip", random_mean=1.0),
            norm=by_head("mamba.norm", channels[0], random_mean=1.0),
            output=Linear.to_hidden(scope, "mamba.output", channels[0], split.heads, bias=self.projection_bias),
            config=self,
            eps=norm.eps,
            split=split,
        )

    def cache_spec(self, options: StepOptions) -> RecurrentSpec:
        split = self._split(options.mesh)
        window = (self.conv_taps - 1, sum(self.channels(split.heads.local, split.keys.local)))
        return RecurrentSpec(split.heads, (self.head_dim, self.state_dim), window)

    def kernel_selectors(self, options: StepOptions) -> KernelSelectors:
        split = self._split(options.mesh)
        shapes: Any = {
            "head_dim": self.head_dim,
            "state_dim": self.state_dim,
            "group": split.local_group,
            "whole_groups": split.uses_all_its_keys,
        }
        return {
            Mamba2.op: functools.partial(mamba2.select, **shapes),
            OP: lambda request, device: choose_if_suited(OP, request, device, "it has no kernel"),
        }

    def _split(self, mesh: MeshShape) -> HeadSplit:
        return mesh.split_heads("recurrent heads", self.heads, self.groups)


@struct.dataclass
class Mamba2(RecurrentMixer):
    op = "mamba2_mixer"

    conv_bias: FusedWeights | None
    log_rate: Float[Array, " heads"]
    step_bias: Float[Array, " heads"]
    skip: Float[Array, " heads"]
    norm: Float[Array, " heads*head_dim"]
    config: Mamba2Config = struct.field(pytree_node=False)
    eps: float = struct.field(pytree_node=False)

    @or_fused(fusion.mamba2_mixer)
    def mix(self, projected: jax.Array, cache: LayerCache | None, ctx: StepContext) -> tuple[jax.Array, Any]:
        config, heads, tokens = self.config, self.split.heads.local, ctx.positions.shape
        channels = config.channels(heads, self.split.keys.local)
        gate, unmixed, step_size = lax.split(projected, (channels[0], sum(channels), heads), axis=2)
        convolved, cache = self.convolve(unmixed, cache, ctx)
        convolved = jax.nn.silu(convolved if self.conv_bias is None else convolved + self.conv_bias.joined())
        x, *directions = lax.split(convolved, channels, axis=2)
        x = x.reshape(*tokens, heads, config.head_dim)
        keys, queries = (
            self.split.keys_in_use(each.reshape(*tokens, -1, config.state_dim), axis=2) for each in directions
        )
        step = jnp.clip(jax.nn.softplus(step_size.astype(jnp.float32) + self.step_bias), *config.step_limits)
        log_decay = -jnp.exp(self.log_rate.astype(jnp.float32)) * step
        inputs = gated_delta.DeltaInputs(queries, keys, x * step[..., None], log_decay, beta=None)
        mixed, cache = fold(zero_padding(inputs, ctx.positions), cache, ctx, (OP, OP))
        gated = (mixed + self.skip[:, None] * x) * jax.nn.silu(gate.astype(jnp.float32)).reshape(x.shape)
        return self.normalise(gated.reshape(gate.shape)), cache

    def normalise(self, gated: Float[Array, "tiles width heads*head_dim"]) -> jax.Array:
        """Over each group, whose heads may lie on several devices."""
        x = gated.reshape(*gated.shape[:2], -1, self.config.head_dim)
        by_head = self.split.heads.gather(jnp.mean(x * x, axis=3), axis=2)
        by_group = by_head.reshape(*x.shape[:2], self.config.groups, -1).mean(axis=3)
        repeated = jnp.repeat(lax.rsqrt(by_group + self.eps), self.config.heads // self.config.groups, axis=2)
        return (x * self.split.heads.own(repeated, axis=2)[..., None]).reshape(gated.shape) * self.norm
