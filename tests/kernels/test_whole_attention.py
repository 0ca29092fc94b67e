"""Attention with no cache, against float64 NumPy, and its derivatives against those of the plain version.

Without cuDNN, XLA's attention takes its place, behind the same restriction: it has only a backward pass.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.whole_attention import api, plain, whole_attention
from tests.kernels.backends import relative_error

HAS_CUDNN = api.suits_cudnn(jax.devices()[0], jnp.bfloat16, 64)
DTYPE, BOUND = (jnp.bfloat16, 2e-2) if HAS_CUDNN else (jnp.float32, 1e-5)
FAST = "cudnn" if HAS_CUDNN else "stand_in_backward"  # in a program that runs the fast backward pass


@pytest.fixture(autouse=True)
def as_with_cudnn(monkeypatch):
    if HAS_CUDNN:
        return
    real = jax.nn.dot_product_attention

    def attention(*heads, mask, implementation, **options):
        function = jax.custom_vjp(lambda heads, mask: real(*heads, mask=mask, **options))

        @jax.jit
        def stand_in_backward(kept, cotangent):
            return jax.vjp(functools.partial(real, mask=kept[1], **options), *kept[0])[1](cotangent), None

        function.defvjp(lambda *arguments: (function(*arguments), arguments), stand_in_backward)
        return function(heads, mask)

    monkeypatch.setattr(jax.nn, "dot_product_attention", attention)
    monkeypatch.setattr(api, "suits_cudnn", lambda *_: True)
    monkeypatch.setattr(api.lax, "platform_dependent", lambda *arguments, cuda, default: cuda(*arguments))


def case(lengths, dim=64):
    """Each row is a list of its sequences' lengths."""
    positions = np.array([np.concatenate([np.arange(each) for each in row]) for row in lengths], np.int32)
    rng = np.random.default_rng(0)
    heads = tuple(jnp.asarray(rng.normal(size=(*positions.shape, count, dim)), DTYPE) for count in (4, 2, 2))
    fast = functools.partial(whole_attention, positions=positions, scale=0.1, packed=max(map(len, lengths)) > 1)
    return heads, fast, functools.partial(plain.attend, positions=positions, scale=0.1)


def loss(attend):
    return lambda heads: jnp.sin(attend(*heads).astype(jnp.float32)).sum()


def assert_close(got, expected):
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert relative_error(*pair) < BOUND


@pytest.mark.parametrize(
    ("lengths", "dim"), [([[2]], 64), ([[131], [131]], 256), ([[70, 1, 60], [131]], 128), ([[3, 61]], 72)], ids=str
)
def test_values_and_gradients(lengths, dim):
    heads, fast, reference = case(lengths, dim)
    queries, keys, values = (np.asarray(each, np.float64).repeat(4 // each.shape[2], axis=2) for each in heads)
    sequence = np.array([np.arange(len(row)).repeat(row) for row in lengths])
    visible = (sequence[:, None, :, None] == sequence[:, None, None]) & np.tri(sequence.shape[1], dtype=bool)
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", queries, keys) * 0.1) * visible
    assert_close(fast(*heads), np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), values))
    gradient = jax.jit(jax.grad(jax.checkpoint(loss(fast))))
    assert FAST in gradient.lower(heads).as_text()
    assert_close(gradient(heads), jax.jit(jax.grad(loss(reference)))(heads))


def test_a_window_reaches_the_fast_path_as_a_mask():
    heads, fast, _ = case([[131]])
    inside = np.tri(131, dtype=bool) & ~np.tri(131, k=-20, dtype=bool)
    queries, keys, values = (np.asarray(each, np.float64).repeat(4 // each.shape[2], axis=2) for each in heads)
    weights = jax.nn.softmax(np.einsum("bqhd,bkhd->bhqk", queries, keys) * 0.1, where=inside)
    assert_close(fast(*heads, window=20), np.einsum("bhqk,bkhd->bqhd", weights, values))
    assert FAST in jax.jit(jax.grad(loss(functools.partial(fast, window=20)))).lower(heads).as_text()


def stacked(heads):
    return jnp.stack([heads[0], -heads[0]], axis=1), *heads[1:]


TRANSFORMS = {
    "jvp": lambda f, heads: jax.jvp(f, heads, heads),
    "jvp of grad": lambda f, heads: jax.jvp(jax.grad(loss(f)), (heads,), (heads,)),
    "grad of grad": lambda f, heads: jax.grad(lambda heads: loss(f)(jax.grad(loss(f))(heads)))(heads),
    "jvp of jvp": lambda f, heads: jax.jvp(lambda *heads: jax.jvp(f, heads, heads)[1], heads, heads),
    "jacfwd": lambda f, heads: jax.jacfwd(lambda factors: f(*map(jnp.multiply, heads, factors)))(jnp.ones(3, DTYPE)),
    "vmap of grad": lambda f, heads: jax.vmap(jax.grad(loss(f)), [(1, None, None)])(stacked(heads)),
    "grad of vmap": lambda f, heads: jax.grad(loss(jax.vmap(f, (1, None, None))))(stacked(heads)),
    "grad of the values": lambda f, heads: jax.grad(lambda values: loss(f)((*heads[:2], values)))(heads[2]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_transformation_still_works(name):
    heads, fast, reference = case([[5, 4], [9]])
    got, expected = (jax.jit(functools.partial(TRANSFORMS[name], jax.jit(each)))(heads) for each in (fast, reference))
    assert_close(got, expected)
