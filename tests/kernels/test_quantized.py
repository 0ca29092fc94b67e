"""Quantised weights and their products, against NumPy's own FP8 and FP4 and a formula written out."""

import functools
import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from kernels_pallas import grouped_matmul as grouped
from kernels_pallas import projection
from kernels_pallas.grouped_matmul import plain as grouped_plain
from kernels_pallas.quantized import api, plain, rounding
from kernels_pallas.quantized.weight import Factor, Scheme, widen
from tests.kernels.backends import BACKENDS, needs_mosaic, relative_error, skip_if_slow

TWO_LEVELS = Factor("int8", 32), Factor("float16", 256)
SCHEMES = {
    "int8": Scheme("int8", (Factor("bfloat16", 0),)),
    "fp8": Scheme("fp8", (Factor("bfloat16", 0),)),
    "block-fp8": Scheme("fp8", (Factor("float32", 128),)),
    "int4": Scheme("int4", (Factor("bfloat16", 32),)),
    "awq": Scheme("int4", (Factor("float16", 128),), zeros=True),
    "q4_k": Scheme("int4", TWO_LEVELS, minima=TWO_LEVELS),
    "q6_k": Scheme("int8", (Factor("int8", 16), Factor("float16", 256))),
    "nvfp4": Scheme("fp4", (Factor("float8_e4m3fn", 16), Factor("float32", 0))),
    "mxfp4": Scheme("fp4", (Factor("bfloat16", 32),)),
}


def random_weight(name, shape, dtype=jnp.bfloat16):
    """Every code occurs, and every scale differs from its neighbours."""
    rng = np.random.default_rng(0)

    def draw(array):
        if array.dtype in (np.uint8, np.int8):
            low, high = (-128, 128) if array is shapes.codes else (-8, 8) if array is shapes.zeros else (1, 64)
            values = rng.integers(low, high, array.shape).astype(array.dtype)
            return np.where(values | 128 == 255, 0, values) if shapes.kind == "fp8" else values  # but for NaN
        return rng.uniform(0.02, 0.06, array.shape).astype(array.dtype)

    shapes = SCHEMES[name].within(shape[-1]).shapes(shape, dtype)
    return jax.tree.map(draw, shapes)


def reference(weight):
    codes = np.asarray(weight.codes)
    if weight.kind in ("int4", "fp4"):
        codes = np.stack([codes % 16, codes // 16], axis=-1).reshape(weight.shape)
    views = {"int8": np.int8, "fp8": ml_dtypes.float8_e4m3fn, "int4": ml_dtypes.int4, "fp4": ml_dtypes.float4_e2m1fn}
    values = codes.view(views[weight.kind]).astype(np.float64)

    def spread(arrays):
        each = (np.asarray(x, np.float64).repeat(weight.shape[-1] // x.shape[-2], axis=-2).mT for x in arrays)
        return np.prod(list(each), axis=0)

    if weight.minima:
        return (values + (8 if weight.kind == "int4" else 128)) * spread(weight.scales) - spread(weight.minima)
    return (values - (0 if weight.zeros is None else spread([weight.zeros]))) * spread(weight.scales)


def inputs(*shape, dtype=jnp.bfloat16):
    return np.random.default_rng(1).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("name", SCHEMES)
def test_widening_is_exact_on_the_host_and_on_the_device(name):
    weight = random_weight(name, (2, 6, 512), np.float32)
    expected = reference(weight)
    for got in (widen(weight), jax.jit(widen)(weight)):
        np.testing.assert_allclose(got, expected, rtol=2e-7, atol=1e-7 * np.abs(expected).max() * bool(weight.minima))


@pytest.mark.parametrize(
    ("name", "bound"), list(zip(SCHEMES, [0.01, 0.03, 0.03, 0.085, 0.11, 0.085, 0.007, 0.1, 0.11], strict=True))
)
def test_rounding_fills_every_scheme(name, bound):
    """The bounds are a little above the error of rounding a normal distribution to that grid."""
    wide, scheme = inputs(2, 8, 512, dtype=np.float32) * np.geomspace(0.01, 10, 8)[:, None], SCHEMES[name].within(512)
    wide[0, 0], wide[1, 1, :256] = 0, 0
    weight = jax.jit(rounding.quantize, static_argnums=(1, 2))(wide, scheme, jnp.float32)
    assert weight.scheme == scheme and not reference(weight)[0, 0].any()
    assert np.mean([relative_error(got, row) for got, row in zip(reference(weight)[1], wide[1], strict=True)]) < bound


@pytest.mark.parametrize("name", SCHEMES)
def test_rounding_does_not_hide_weights_that_have_diverged(name):
    wide = inputs(3, 512, dtype=np.float32)
    wide[0, 5], wide[1, 300] = np.nan, np.inf
    values = widen(jax.jit(rounding.quantize, static_argnums=(1, 2))(wide, SCHEMES[name].within(512), jnp.float32))
    assert np.isnan(values[0, 5]) and np.isnan(values[1, 300]) and np.isfinite(values[2]).all()


@pytest.mark.parametrize(
    ("name", "accelerator", "digits"),
    [*itertools.product(SCHEMES, [False, True], [True]), ("int8", False, False), ("block-fp8", False, False)],
)
def test_every_plain_way_keeps_float32(name, accelerator, digits, monkeypatch):
    monkeypatch.setattr(plain, "has_only_avx2", lambda: not digits)
    if not accelerator and jax.default_backend() != "cpu":
        pytest.skip("only a CPU takes these ways")
    monkeypatch.setattr(plain, "on_accelerator", lambda: accelerator)
    monkeypatch.setattr(plain, "STRIP_ENTRIES", 1)
    weight = random_weight(name, (131, 512), np.float32)
    for rows in (1, 2, 3, 20):
        x = inputs(rows, 512, dtype=np.float32) * np.where(np.arange(512) == 7, 1000, 1)  # with an outlier
        x[1:2] = 0
        got = jax.jit(lambda *pair: plain.multiply(*pair))(x, weight)
        assert relative_error(got, x @ reference(weight).T) < 2e-6


@pytest.mark.parametrize(("name", "rows"), [("int4", 1), ("int8", 2), ("int4", 3)])
def test_the_gradient_keeps_no_wide_matrix(name, rows):
    weight, x = jax.device_put(random_weight(name, (64, 256), np.float32)), inputs(rows, 256, dtype=np.float32)
    _, backward = jax.vjp(lambda x: plain.multiply(x, weight), x)
    assert max(leaf.nbytes for leaf in jax.tree.leaves(backward)) == weight.codes.nbytes
    assert relative_error(backward(x[:, :64])[0], x[:, :64] @ reference(weight)) < 1e-6


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "rows", "size"),
    [
        *((name, rows, 512) for name in SCHEMES for rows in (1, 3)),
        ("int4", 1, 2816),
        *(("mxfp4", rows, 2880) for rows in (1, 5)),  # no power of two from 128 up divides these inputs
        ("int4", 1, 448),
        ("int4", 64, 960),
        ("fp8", 1, 1408),
        ("fp8", 20, 1408),
        ("awq", 64, 384),
        ("int8", 131, 256),
    ],
)
def test_products(backend, name, rows, size):
    weight, x = random_weight(name, (128, size)), inputs(rows, size)
    assert projection.fits([weight])
    got = projection.linear(x, weight, backend=backend)
    rounds_weights = backend == "plain" and jax.default_backend() != "cpu"
    assert relative_error(got, x.astype(np.float64) @ reference(weight).T) < (4e-3 if rounds_weights else 2e-5)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(
    ("parts", "rows", "gated"),
    [
        ([("int4", 256)], 1, True),
        ([("block-fp8", 128)], 8, True),
        ([("fp8", 128), ("wide", 64)], 1, False),  # as in Gated DeltaNet
        ([("q4_k", 64), ("wide", 32), ("q6_k", 128)], 3, False),
        ([("wide", 32), ("awq", 192)], 1, False),
    ],
)
def test_the_kernel_takes_the_norm_the_gate_and_matrices_side_by_side(backend, parts, rows, gated):
    matrices = [inputs(size, 1024) if name == "wide" else random_weight(name, (size, 1024)) for name, size in parts]
    wide = [each.astype(np.float64) if isinstance(each, np.ndarray) else reference(each) for each in matrices]
    (stream, update), scale = inputs(2, rows, 1024), inputs(1024, dtype=np.float32) / 64
    assert projection.takes_norm(stream, matrices, gated, backend)
    norm = projection.AddNorm(update, scale, factor=0.5, eps=0.3, offset=0.0)
    total, got = projection.add_norm_linear(stream, norm, matrices, gated=gated, backend=backend)
    summed = stream.astype(np.float64) + 0.5 * update.astype(np.float64)
    expected = [summed / np.sqrt((summed**2).mean(1, keepdims=True) + 0.3) * scale @ each.T for each in wide]
    if gated:
        gate, up = np.split(expected[0], 2, axis=1)
        expected = [gate * (1 + np.tanh(gate / 2)) / 2 * up]
    assert relative_error(total, summed) < 3e-3
    for part, own in zip(np.split(got, np.cumsum([len(each.T) for each in expected])[:-1], 1), expected, strict=True):
        assert relative_error(part, own) < 6e-3


@pytest.mark.parametrize("backend", [*BACKENDS, "batched"])
@pytest.mark.parametrize(("name", "sizes"), [("awq", [3, 0, 40, 1]), ("block-fp8", [0, 1, 0, 0])])
def test_experts(backend, name, sizes, monkeypatch):
    if backend == "batched":
        monkeypatch.setattr(grouped_plain, "on_accelerator", lambda: True)
    weights, x = random_weight(name, (4, 64, 256)), inputs(sum(sizes) + 1, 256)
    multiply = grouped.grouped_matmul.__wrapped__  # its own trace, since the patch is in no cache's key
    got = jax.jit(functools.partial(multiply, backend=backend.replace("batched", "plain")))(x, weights, np.array(sizes))
    expected = np.einsum("ri,roi->ro", x[:-1].astype(np.float64), reference(weights).repeat(sizes, axis=0))
    assert relative_error(got[:-1], expected) < 5e-3 and not got[-1].any()


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_gpt_oss_sized_experts_by_choice_and_in_groups(backend):
    skip_if_slow(backend)
    weights, x, experts = random_weight("mxfp4", (3, 64, 2880)), inputs(4, 2880), np.array([0, 0, 0, 2], np.int32)
    expected = np.einsum("ri,roi->ro", x.astype(np.float64), reference(weights)[experts])
    by_choice = projection.linear_by_expert(x[None], weights, experts[None], backend=backend)[0]
    assert projection.fits([weights]) and relative_error(by_choice, expected) < 5e-3
    assert relative_error(grouped.grouped_matmul(x, weights, np.array([3, 0, 1]), backend=backend), expected) < 5e-3


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("size", [128, 768])  # XLA rounds the first
def test_fp8_products_round_each_token_by_itself_and_only_where_there_are_many(backend, size):
    weight = random_weight("fp8", (64, size))
    x = inputs(65, size, dtype=np.float32) * np.geomspace(1e-3, 1e3, 65)[:, None]
    x = x.astype(jnp.bfloat16).astype(np.float32)
    scale = np.abs(x).max(axis=1, keepdims=True) / np.float32(448)
    rounded = (x / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scale
    multiply = functools.partial(api.quantized_matmul, weight=weight, fp8_products=backend)
    assert relative_error(multiply(x) / scale, rounded @ reference(weight).T / scale) < 6e-3
    assert relative_error(multiply(x[:64]) / scale[:64], x[:64] @ reference(weight).T / scale[:64]) < 4e-3
    x[0], x[1, 5], x[2, 7] = 0, np.nan, np.inf
    got = np.asarray(multiply(x))
    assert not got[0].any() and np.isnan(got[1:3]).all() and np.isfinite(got[3:]).all()


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_an_fp8_mlp_rounds_its_tokens_and_its_units(backend):
    def rounded(x):
        scale = np.abs(x).max(axis=1, keepdims=True) / 448
        return (x / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scale

    gate_up, down, x = random_weight("fp8", (1024, 256)), random_weight("fp8", (64, 512)), inputs(65, 256) / 64
    assert api.takes_fp8_mlp(65, gate_up, down) and not api.takes_fp8_mlp(64, gate_up, down)
    gate, up = np.split(rounded(x.astype(np.float64)) @ reference(gate_up).T, 2, axis=1)
    got = api.fp8_mlp(x.astype(jnp.bfloat16), gate_up, down, backend=backend)
    # The sums in bfloat16 move some units to the next code. Not rounding them at all would give 2.6e-2.
    assert relative_error(got, rounded(gate / (1 + np.exp(-gate)) * up) @ reference(down).T) < 2e-2


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(
    ("name", "strips", "height"),
    [("int4", 1, 64), ("fp8", 2, 128), ("q4_k", 1, 64), ("block-fp8", 3, 192), ("awq", 3, 192)],
)
def test_one_token_with_one_block_on_each_multiprocessor(backend, name, strips, height, monkeypatch):
    from kernels_pallas.projection import launch

    monkeypatch.setattr("kernels_pallas.hopper.multiprocessors", lambda: 1 if backend == "interpret" else 10)
    weight, x = random_weight(name, (64 * strips * (1 if backend == "interpret" else 5), 4096)), inputs(1, 4096)
    (plan,) = launch.plan_launches(1, [jax.tree.map(lambda x: x[None], weight)], 1, 1, False, backend != "interpret")
    assert plan.stages == 4 and plan.height == (64 if backend != "interpret" and strips == 2 else height)
    assert (
        relative_error(projection.linear(x, weight, backend=backend), x.astype(np.float64) @ reference(weight).T) < 2e-5
    )


@needs_mosaic
@pytest.mark.parametrize(
    ("rows", "outputs", "size"), [(1, 12288, 4096), (1, 4096, 12288), (40, 4096, 12288), (8, 2048, 384)]
)
@pytest.mark.parametrize("name", SCHEMES)
def test_the_kernel_lowers(name, rows, outputs, size):
    weight = SCHEMES[name].within(size).shapes((outputs, size), jnp.bfloat16)
    x = jax.ShapeDtypeStruct((rows, size), jnp.bfloat16)
    traced = projection.linear.trace(x, weight, dtype=jnp.bfloat16, backend="mosaic_gpu")
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@needs_mosaic
@pytest.mark.parametrize("rows", [1, 3, 65])
def test_matrices_side_by_side_lower_whatever_their_outputs_add_up_to(rows):
    """These are Qwen3.5-0.8B's."""
    shapes = [SCHEMES["fp8"].within(1024).shapes((8192, 1024), jnp.bfloat16), inputs(32, 1024)]
    options = {"dtype": jnp.bfloat16, "backend": "mosaic_gpu", "fp8_products": "mosaic_gpu"}
    traced = projection.linear.trace(inputs(rows, 1024), shapes, **options)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
