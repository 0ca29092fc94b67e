"""The cases of top-k with top-p, on the vocabulary of Qwen3.5. The reference sorts it."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxinfer.api.sampling import pack_sampling
from jaxinfer.bench.cases import Case
from jaxinfer.core.devices import default_device
from jaxinfer.sampling.params import SamplingParams
from jaxinfer.sampling.sampler import Ahead, History, sample, shape_logits
from kernels_pallas import truncation


class Shape(NamedTuple):
    work: Literal["filter", "filter, draw"]
    batch: int = 64
    vocab: int = 248_320
    top_k: int = 64
    top_p: float = 0.9


SHAPES = (Shape("filter"), Shape("filter, draw"))


def case(shape: Shape, kernels: str) -> Case:
    work, batch, vocab, top_k, top_p = shape
    backend = truncation.select(kernels, default_device()).backend

    def make(key: jax.Array) -> tuple[Any, None]:
        logits_key, seed_key = jax.random.split(key)
        sampling = pack_sampling(SamplingParams(temperature=0.7, top_k=top_k, top_p=top_p), batch=batch)
        history = History(jnp.zeros((batch, 16), jnp.int32), jnp.ones(batch, jnp.int32), jnp.ones(batch, jnp.int32))
        logits, keys = 3 * jax.random.normal(logits_key, (batch, vocab)), jax.random.bits(seed_key, (batch, 2))
        return (logits, sampling, history, keys, jnp.ones(batch, bool)), None

    def step(inputs: Any, state: None, call: int) -> tuple[jax.Array, None]:
        logits, sampling, history, keys, running = inputs
        if work == "filter":
            return shape_logits(logits, sampling, running, backend), None
        here = Ahead(history.tokens[:, :0], jnp.zeros(1, jnp.int32))
        return sample(logits[:, None], sampling, history, here, keys, running, backend)[:, 0], None

    def reference(inputs: Any, state: None, call: int) -> tuple[jax.Array, None]:
        logits, sampling, history, keys, _ = inputs
        scaled = (logits - logits.max(axis=1, keepdims=True)) / sampling.temperature[:, None]
        best = jax.lax.top_k(scaled, top_k)[0]
        total = jnp.where(scaled >= best[:, -1:], jnp.exp(scaled), 0).sum(axis=1, keepdims=True)
        needed = jnp.cumsum(jnp.exp(best), axis=1) - jnp.exp(best) < top_p * total
        kept = jnp.where(scaled >= jnp.where(needed, best, 0).min(axis=1, keepdims=True), scaled, -jnp.inf)
        if work == "filter":
            return kept, None
        keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(keys, impl="threefry2x32"), history.lengths)
        return jax.vmap(jax.random.categorical)(keys, kept), None

    passes = 2 if work == "filter" else 1  # a draw need not store the filtered logits
    return Case(
        shape._asdict(), backend, make, jax.jit(step), reference, 1e-6, size=passes * 4 * batch * vocab, calls=8
    )
