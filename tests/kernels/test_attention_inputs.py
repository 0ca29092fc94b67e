from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.paged_attention import (
    HeadNorms,
    LatentWeights,
    Turn,
    prepare_heads,
    prepare_latents,
    select_inputs,
    storage_dtype,
)
from tests.kernels.backends import BACKENDS, needs_mosaic, relative_error

HEADS, KV_HEADS, EPS = 4, 2, 0.3
TABLE = np.array([[3, 1], [-1, -1], [0, -1]], np.int32)
POSITIONS = np.array([[63, 64], [-1, -1], [5, -1]], np.int32)


class Case(NamedTuple):
    dim: int
    half: int
    gated: bool = False
    norm: str | None = None
    sections: str = "qkv"
    value_norm: bool = False

    @property
    def options(self):
        return {"heads": HEADS, "eps": EPS, "offset": 1.0, "sections": self.sections, "value_norm": self.value_norm}


CASES = [Case(256, 32, True, "each"), Case(64, 32), Case(128, 0, norm="each"), Case(96, 20, norm="each")]
CASES += [Case(128, 27, norm="joint"), Case(512, 256, False, "each", "qk", True), Case(256, 128, False, "each", "q")]


def problem(case):
    rng, dim = np.random.default_rng(0), case.dim
    heads = HEADS * (1 + case.gated) + (len(case.sections) - 1) * KV_HEADS
    projected = rng.standard_normal((3, 2, heads, dim)) * rng.uniform(0.5, 2, (heads, 1))
    projected = projected.reshape(3, 2, -1).astype(jnp.bfloat16)
    projected[POSITIONS < 0] = np.nan
    sizes = (HEADS * dim, KV_HEADS * dim) if case.norm == "joint" else (dim, dim)
    norms = HeadNorms(*(rng.standard_normal(size, np.float32) for size in sizes)) if case.norm else None
    angles = rng.uniform(0, 7, (3, 2, case.half)).astype(np.float32)
    pages = rng.standard_normal((4, 2, KV_HEADS, 64, dim)).astype(jnp.bfloat16)
    return projected, norms, Turn(np.cos(angles), np.sin(angles)), pages


def normed(x, weight):
    runs = x.reshape(-1, len(weight))
    return (runs / np.sqrt((runs * runs).mean(1, keepdims=True) + EPS) * (1 + weight)).reshape(x.shape)


def normed_and_turned(x, weight, cos, sin):
    """One token's heads in float64, with each pair as a complex number."""
    half, x = len(cos), x if weight is None else normed(x, weight)
    turned = (x[:, :half] + 1j * x[:, half : 2 * half]) * (cos + 1j * sin)
    return np.concatenate([turned.real, turned.imag, x[:, 2 * half :]], axis=1)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("case", CASES)
def test_it_prepares_the_queries_and_stores_only_real_tokens(case, backend):
    projected, norms, turn, pages = problem(case)
    stored = jnp.array(pages.view(storage_dtype(jnp.bfloat16, jax.default_backend())))
    queries, stored = prepare_heads(projected, norms, turn, stored, TABLE, POSITIONS, backend=backend, **case.options)
    stored, (query_norm, key_norm) = np.array(stored).view(jnp.bfloat16), norms or (None, None)
    for token in zip(*np.nonzero(POSITIONS >= 0), strict=True):
        heads, angles = projected[token].astype(np.float64).reshape(-1, case.dim), (turn.cos[token], turn.sin[token])
        first, rest = np.split(heads, [HEADS * (1 + case.gated)])
        assert relative_error(queries[token], normed_and_turned(first[:: 1 + case.gated], query_norm, *angles)) < 4e-3
        if case.sections == "q":
            continue
        slot = TABLE[token[0], POSITIONS[token] // 64], ..., POSITIONS[token] % 64, slice(None)
        keys, values = stored[slot]
        assert relative_error(keys, normed_and_turned(rest[:KV_HEADS], key_norm, *angles)) < 4e-3
        if case.value_norm:
            assert relative_error(values, normed(rest[-KV_HEADS:], np.zeros(case.dim))) < 4e-3
        else:
            np.testing.assert_array_equal(values.astype(np.float64), rest[-KV_HEADS:])
        stored[slot] = pages[slot]
    np.testing.assert_array_equal(stored.view(np.uint16), pages.view(np.uint16))


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("dim", [64, 128])
def test_an_fp8_cache_gets_the_wide_ones_values_rounded(dim, backend):
    projected, *others, pages = problem(Case(dim, dim // 2))
    arguments, options = ((projected * 200).astype(jnp.bfloat16), *others), {"heads": HEADS, "backend": backend}
    wide, narrow = (
        np.asarray(prepare_heads(*arguments, jnp.zeros(pages.shape, dtype), TABLE, POSITIONS, **options)[1])
        for dtype in (jnp.bfloat16, jnp.uint8)
    )
    assert wide.max() > 448
    np.testing.assert_array_equal(narrow, np.clip(wide, -448, 448).astype(jnp.float8_e4m3fn).view(np.uint8))


@needs_mosaic
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("stored", [jnp.bfloat16, np.uint8])
def test_lowers_for_cuda(case, stored):
    *inputs, pages = problem(case)
    traced = prepare_heads.trace(
        *inputs, np.zeros(pages.shape, stored), TABLE, POSITIONS, backend="mosaic_gpu", **case.options
    )
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_small_heads_turn_only_whole_runs_of_dimensions():
    """The card would fault on the others, and the interpreter would not."""
    choice = select_inputs("auto", jax.devices()[0], dtype=jnp.bfloat16, head_dim=96, rotary_dim=54, own_heads=True)
    assert choice.backend == "plain" and "not 54" in choice.reason
    with pytest.raises(ValueError, match="not 54"):
        prepare_heads(*problem(Case(96, 27)), TABLE, POSITIONS, heads=HEADS, backend="mosaic_gpu")


def latent_problem(stored, heads=2, content_dim=32):
    rng = np.random.default_rng(0)
    shapes = (3, 2, heads, content_dim + 64), (3, 2, 128 + 576), (heads * (content_dim + 16), 512)
    queries, projected, up = (rng.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes)
    angles, weights = rng.uniform(0, 7, (3, 2, 32)).astype(np.float32), LatentWeights(rng.random(512, np.float32), up)
    return queries, projected, weights, Turn(np.cos(angles), np.sin(angles)), jnp.zeros((4, 1, 1, 64, 576), stored)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(("interleaved", "stored"), [(True, jnp.bfloat16), (False, jnp.float8_e4m3fn)])
def test_it_prepares_latent_queries_and_stores_only_real_tokens(interleaved, stored, backend):
    queries, projected, weights, turn, _ = inputs = latent_problem(storage_dtype(stored, jax.default_backend()))
    absorbed, pages = prepare_latents(*inputs, TABLE, POSITIONS, eps=EPS, interleaved=interleaved, backend=backend)
    pages, to_keys = np.array(pages).view(stored), weights.up.reshape(2, -1, 512)[:, :32].astype(np.float64)
    order = np.arange(64).reshape(32, 2).T.ravel() if interleaved else np.arange(64)
    for token in zip(*np.nonzero(POSITIONS >= 0), strict=True):
        content, rotary = np.split(queries[token].astype(np.float64), [32], axis=1)
        latent, key = np.split(projected[token][None, 128:].astype(np.float64), [512], axis=1)
        turned = normed_and_turned(np.concatenate([rotary, key])[:, order], None, turn.cos[token], turn.sin[token])
        assert relative_error(absorbed[token][:, :512], np.einsum("hc,hcr->hr", content, to_keys)) < 4e-3
        assert relative_error(absorbed[token][:, 512:], turned[:-1]) < 4e-3
        entry = pages[TABLE[token[0], POSITIONS[token] // 64], 0, 0, POSITIONS[token] % 64]
        for got, expected in zip(
            np.split(entry, [512]), (normed(latent[0], weights.norm - 1), turned[-1]), strict=True
        ):
            assert relative_error(got, expected) < jnp.finfo(stored).eps / 2
        entry[:] = 0
    assert not pages.view(np.uint8).any()


@needs_mosaic
@pytest.mark.parametrize(("interleaved", "stored"), [(True, jnp.bfloat16), (False, np.uint8)])
def test_the_latents_lower_for_cuda(interleaved, stored):
    options = {"eps": EPS, "interleaved": interleaved, "backend": "mosaic_gpu"}
    traced = prepare_latents.trace(*latent_problem(stored, 20, 192), TABLE, POSITIONS, **options)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
