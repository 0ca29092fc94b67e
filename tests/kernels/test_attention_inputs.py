import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.paged_attention import HeadNorms, Turn, prepare_heads, storage_dtype
from tests.kernels.backends import BACKENDS, needs_mosaic, relative_error

HEADS, KV_HEADS, EPS = 4, 2, 0.3
TABLE = np.array([[3, 1], [-1, -1], [0, -1]], np.int32)
POSITIONS = np.array([[63, 64], [-1, -1], [5, -1]], np.int32)
CASES = [(256, 32, True, True), (128, 64, False, False), (128, 0, False, True), (256, 27, False, False)]


def problem(dim, half, gated, normed):
    rng = np.random.default_rng(0)
    projected = rng.standard_normal((3, 2, (HEADS * (1 + gated) + 2 * KV_HEADS) * dim)).astype(jnp.bfloat16)
    projected[POSITIONS < 0] = np.nan
    norms = HeadNorms(*rng.standard_normal((2, dim), np.float32)) if normed else None
    angles = rng.uniform(0, 7, (3, 2, half)).astype(np.float32)
    pages = rng.standard_normal((4, 2, KV_HEADS, 64, dim)).astype(jnp.bfloat16)
    return projected, norms, Turn(np.cos(angles), np.sin(angles)), pages


def normed_and_turned(x, weight, cos, sin):
    """One token's heads in float64, with each pair as a complex number."""
    half = len(cos)
    if weight is not None:
        x = x / np.sqrt((x * x).mean(1, keepdims=True) + EPS) * (1 + weight)
    turned = (x[:, :half] + 1j * x[:, half : 2 * half]) * (cos + 1j * sin)
    return np.concatenate([turned.real, turned.imag, x[:, 2 * half :]], axis=1)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(("dim", "half", "gated", "normed"), CASES)
def test_it_prepares_the_queries_and_stores_only_real_tokens(dim, half, gated, normed, backend):
    projected, norms, turn, pages = problem(dim, half, gated, normed)
    stored = jnp.array(pages.view(storage_dtype(jnp.bfloat16, jax.default_backend())))
    queries, stored = prepare_heads(
        projected, norms, turn, stored, TABLE, POSITIONS, heads=HEADS, eps=EPS, offset=1.0, backend=backend
    )
    stored, (query_norm, key_norm) = np.array(stored).view(jnp.bfloat16), norms or (None, None)
    for token in zip(*np.nonzero(POSITIONS >= 0), strict=True):
        heads, angles = projected[token].astype(np.float64).reshape(-1, dim), (turn.cos[token], turn.sin[token])
        expected = normed_and_turned(heads[: -2 * KV_HEADS : 1 + gated], query_norm, *angles)
        assert relative_error(queries[token], expected) < 4e-3
        slot = TABLE[token[0], POSITIONS[token] // 64], ..., POSITIONS[token] % 64, slice(None)
        keys, values = stored[slot]
        assert relative_error(keys, normed_and_turned(heads[-2 * KV_HEADS : -KV_HEADS], key_norm, *angles)) < 4e-3
        np.testing.assert_array_equal(values.astype(np.float64), heads[-KV_HEADS:])
        stored[slot] = pages[slot]
    np.testing.assert_array_equal(stored.view(np.uint16), pages.view(np.uint16))


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_an_fp8_cache_gets_the_wide_ones_values_rounded(backend):
    projected, *others, pages = problem(*CASES[1])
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
    *inputs, pages = problem(*case)
    traced = prepare_heads.trace(
        *inputs, np.zeros(pages.shape, stored), TABLE, POSITIONS, heads=HEADS, backend="mosaic_gpu"
    )
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
