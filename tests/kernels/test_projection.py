import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas import numerics
from kernels_pallas.add_norm import add_norm, add_norm_logits
from kernels_pallas.add_norm import norm as norm_alone
from kernels_pallas.projection import AddNorm, add_norm_linear, linear, linear_by_expert
from tests.kernels.backends import BACKENDS, needs_mosaic, relative_error


def normal(*shape, scale=1.0, dtype=jnp.bfloat16):
    return (np.random.default_rng(sum(shape)).standard_normal(shape, np.float32) * scale).astype(dtype)


def exact(x, weight, gated):
    result = x.astype(np.float64) @ weight.astype(np.float64).T
    gate, up = np.split(result, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up if gated else result


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "gated", "dtype"),
    [
        (1, 96, 2048, False, "float32"),  # on a GPU, a cluster of 8, and a last strip that overlaps
        (3, 128, 1344, True, "bfloat16"),  # more steps than stages
        (12, 192, 512, True, "float32"),
        (16, 64, 1024, False, "bfloat16"),
        (60, 8192, 128, True, "bfloat16"),
        (65, 40, 72, True, "bfloat16"),  # left to XLA
    ],
)
def test_linear(rows, outputs, inputs, gated, dtype, backend):
    if backend == "interpret" and outputs // (1 + gated) % 64 == 32:
        outputs += 32 * (1 + gated)  # two blocks would store the same values, which it reports as a race
    x, weight = normal(rows, inputs), normal(outputs, inputs, scale=inputs**-0.5)
    result = linear(x, weight, dtype=dtype, gated=gated, backend=backend)
    assert result.dtype == dtype
    assert relative_error(result, exact(x, weight, gated)) < (1e-5 if dtype == "float32" else 5e-3)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's products depend on the order")
@pytest.mark.parametrize("rows", [3, 64])
def test_a_cpu_multiplies_a_few_rows_with_the_weight_on_the_left(rows):
    x, weight = normal(rows, 256, dtype=np.float32), normal(384, 256, dtype=np.float32)
    program = jax.jit(lambda x, weight: linear(x, weight, dtype="float32", backend="plain")).lower(x, weight).compile()
    (leading,) = re.findall(r"= f32\[(\d+)[,\]].* dot\(", program.as_text())
    assert leading == "384"
    assert relative_error(program(x, weight), exact(x, weight, False)) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("shared", "gated"), [(True, True), (False, False)])
def test_linear_by_expert(shared, gated, backend):
    x, weights = normal(2, 1 if shared else 3, 256), normal(5, 128, 256, scale=1 / 16)
    experts = np.array([[4, 0, 2], [2, 1, 4]], np.int32)
    expected = [[exact(x[t, 0 if shared else c], weights[experts[t, c]], gated) for c in range(3)] for t in range(2)]
    assert relative_error(linear_by_expert(x, weights, experts, gated=gated, backend=backend), expected) < 5e-3


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [192, 384, 2560])
def test_add_norm(size, backend):
    (stream, update), weight = normal(2, 3, size), normal(size, dtype=np.float32)
    total, normed = add_norm(stream, update, weight, factor=0.5, eps=0.3, offset=1.0, backend=backend)
    expected = stream.astype(np.float64) + 0.5 * update.astype(np.float64)
    assert relative_error(total, expected) < 3e-3
    assert relative_error(normed, expected / np.sqrt((expected**2).mean(1, keepdims=True) + 0.3) * (1 + weight)) < 4e-3


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "gated"),
    [(1, 128, 2048, False), (3, 256, 1344, True), (8, 128, 1024, True)],  # on a GPU, clusters of 8, 1 and 8
)
def test_add_norm_linear(rows, outputs, inputs, gated, backend):
    stream, update = normal(2, rows, inputs) * np.arange(1, rows + 1, dtype=jnp.bfloat16)[:, None]
    scale, weight = normal(inputs, dtype=np.float32), normal(outputs, inputs, scale=inputs**-0.5)
    norm, upcoming = AddNorm(update, scale, factor=0.5, eps=0.3, offset=1.0), normal(48, 256)
    total, result = add_norm_linear(stream, norm, weight, gated=gated, upcoming=upcoming, backend=backend)
    expected = stream.astype(np.float64) + 0.5 * update.astype(np.float64)
    assert relative_error(total, expected) < 3e-3
    normed = expected / np.sqrt((expected**2).mean(1, keepdims=True) + 0.3) * (1 + scale)
    assert relative_error(result, exact(normed, weight, gated)) < 6e-3


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_the_norm_alone_and_with_a_routers_logits(backend):
    (stream, update), weight, matrix, bias = normal(2, 2, 320), normal(320, dtype=np.float32), normal(5, 320), normal(5)
    options = {"eps": 0.3, "offset": 1.0, "backend": backend}
    total, normed, logits = add_norm_logits(stream, update, weight, matrix, bias, factor=0.5, **options)
    expected = stream.astype(np.float64) + 0.5 * update.astype(np.float64)
    assert relative_error(total, expected) < 3e-3
    for got in (normed, norm_alone(total, weight, **options)):
        assert relative_error(got, expected / np.sqrt((expected**2).mean(1, keepdims=True) + 0.3) * (1 + weight)) < 4e-3
    assert (
        relative_error(logits, np.asarray(normed, np.float64) @ matrix.astype(np.float64).T + bias.astype(np.float64))
        < 1e-5
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_gelu_gate(backend):
    x, weight = normal(3, 256), normal(128, 256, scale=1 / 8)
    gate, up = np.split(exact(x, weight, False), 2, axis=-1)
    expected = gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2 * up
    assert relative_error(linear(x, weight, gated=True, activation="gelu_tanh", backend=backend), expected) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("outputs", "inputs"), [(5120, 2880), (2880, 4096)])
def test_a_bias_with_and_without_the_norm(outputs, inputs, backend, monkeypatch):
    """gpt-oss's, with steps of 192 inputs and with clusters. The last strip's spare rows lie past the bias."""
    if backend == "interpret":
        monkeypatch.setattr("kernels_pallas.hopper.multiprocessors", lambda: 4)
        monkeypatch.setattr("kernels_pallas.projection.launch.LARGE", 0)
    if backend != "mosaic_gpu":
        outputs, inputs = 160, {2880: 576, 4096: 512}[inputs]
    (stream, update), weight, bias = normal(2, 2, inputs), normal(outputs, inputs, scale=inputs**-0.5), normal(outputs)
    result = linear(stream, weight, bias, backend=backend)
    assert relative_error(result, exact(stream, weight, False) + bias.astype(np.float64)) < 1e-5
    if backend != "plain":
        norm = AddNorm(update, np.zeros(inputs, np.float32), 1.0, 0.0, 1.0)
        _, result = add_norm_linear(stream, norm, weight, bias, gated=False, backend=backend)
        total = stream.astype(np.float64) + update.astype(np.float64)
        expected = exact(total / np.sqrt((total**2).mean(1, keepdims=True)), weight, False) + bias.astype(np.float64)
        assert relative_error(result, expected) < 6e-3


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(("outputs", "inputs", "gated"), [(9216, 1024, True), (2592, 4096, False), (17408, 512, False)])
def test_a_large_weight_is_shared_out_evenly(outputs, inputs, gated, backend, monkeypatch):
    """Blocks of 72 rows; of 40, in clusters and with an overlap; and of 72 again, two to a multiprocessor."""
    if backend == "interpret":
        monkeypatch.setattr("kernels_pallas.hopper.multiprocessors", lambda: 4)
        monkeypatch.setattr("kernels_pallas.projection.launch.LARGE", 0)
        outputs, inputs = {9216: 288, 2592: 160, 17408: 576}[outputs], 768
    (stream, update), scale = normal(2, 3, inputs), np.zeros(inputs, np.float32)
    weight = normal(outputs * (1 + gated), inputs, scale=inputs**-0.5)
    result = linear(stream, weight, gated=gated, upcoming=weight, backend=backend)
    assert relative_error(result, exact(stream, weight, gated)) < 1e-5
    total, result = add_norm_linear(stream, AddNorm(update, scale, 1.0, 0.0, 1.0), weight, gated=gated, backend=backend)
    expected = stream.astype(np.float64) + update.astype(np.float64)
    assert relative_error(total, expected) < 3e-3
    assert relative_error(result, exact(expected / np.sqrt((expected**2).mean(1, keepdims=True)), weight, gated)) < 6e-3


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(
    ("rows", "outputs", "gated", "dtype"),
    [
        (20, 9216, True, "bfloat16"),
        (64, 12352, False, "bfloat16"),
        (9, 16896, True, "float32"),
        (64, 18432, False, "float32"),
    ],
)
def test_a_large_weight_is_shared_out_evenly_for_more_rows(rows, outputs, gated, dtype, backend, monkeypatch):
    """Blocks of 72, 96 and 144 rows, which store 8 tokens at a time, and of 128."""
    if backend == "interpret":
        monkeypatch.setattr("kernels_pallas.hopper.multiprocessors", lambda: 4)
        monkeypatch.setattr("kernels_pallas.projection.launch.LARGE", 0)
        monkeypatch.setattr("kernels_pallas.projection.api.NARROW_OUTPUTS", 0)
        outputs = {9216: 288, 12352: 384, 16896: 512, 18432: 576}[outputs]
    x, weight = normal(rows, 1024), normal(outputs * (1 + gated), 1024, scale=1 / 32)
    result = linear(x, weight, dtype=dtype, gated=gated, backend=backend)
    assert relative_error(result, exact(x, weight, gated)) < (1e-5 if dtype == "float32" else 5e-3)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(
    ("rows", "outputs", "dtype"), [(17, 2560, "bfloat16"), (64, 6144, "float32"), (40, 8160, "float32")]
)
def test_pairs_of_blocks_take_many_rows_and_few_outputs(rows, outputs, dtype, backend, monkeypatch):
    """On a GPU, strips of 40 rows, of 96, and of 128 with an overlap."""
    inputs = 4352
    if backend == "interpret":
        monkeypatch.setattr("kernels_pallas.hopper.multiprocessors", lambda: 4)
        monkeypatch.setattr("kernels_pallas.projection.api.MIN_PAIRED_OUTPUTS", 0)
        monkeypatch.setattr("kernels_pallas.projection.api.MIN_PAIRED_INPUTS", 0)
        outputs, inputs = {2560: 160, 6144: 96, 8160: 224}[outputs], 1024  # with no pairs, since it has no clusters
    x, weight, bias = normal(rows, inputs), normal(outputs, inputs, scale=inputs**-0.5), normal(outputs)
    traced = linear.trace(x, weight, bias, dtype=dtype, upcoming=weight, backend=backend)
    assert "async_prefetch" in str(traced.jaxpr)  # and so not left to XLA
    result = linear(x, weight, bias, dtype=dtype, upcoming=weight, backend=backend)
    assert relative_error(result, exact(x, weight, False) + bias.astype(float)) < (1e-5 if dtype == "float32" else 5e-3)


@needs_mosaic
def test_every_pair_has_a_multiprocessor_for_each_of_its_blocks():
    from kernels_pallas.projection.launch import plan_launch

    for outputs in range(2560, 8192, 32):
        height, splits, *_ = plan_launch(1, outputs, 4096, 1, 24, clusters=True)
        assert splits == 2 and 105 < splits * -(-outputs // height) <= 132


@needs_mosaic
@pytest.mark.parametrize("rows", [24, 48, 64])
def test_pairs_of_every_height_fit_in_shared_memory(rows):
    for outputs in range(2560, 8192, 512):
        x, weight = (jax.ShapeDtypeStruct((count, 4096), jnp.bfloat16) for count in (rows, outputs))
        traced = linear.trace(x, weight, jnp.zeros(outputs), backend="mosaic_gpu")
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()  # which checks that


@needs_mosaic
@pytest.mark.parametrize(
    ("width", "outputs", "height"),
    [(8, 33792, 128), (8, 33824, None), (24, 8448, None), (24, 8480, 72), (64, 16896, 128), (64, 16928, None)],
)
def test_which_launches_are_even_and_staggered(width, outputs, height):
    from kernels_pallas.projection.launch import STRIP, plan_launch

    launch = plan_launch(1, outputs, 1024, 2, width, clusters=True)
    assert (launch.height, launch.staggered) == (height or STRIP, height is not None)


@needs_mosaic
@pytest.mark.parametrize(("steps", "strips"), [(32, 129), (10, 64), (48, 5), (1, 2)])
def test_staggered_strips_take_every_input_once_and_the_last_two_agree(steps, strips):
    from kernels_pallas.projection.launch import stagger

    order = np.array(jax.vmap(lambda strip: stagger(jnp.arange(steps), steps, strip, strips))(jnp.arange(strips)))
    assert (np.sort(order) == np.arange(steps)).all()
    assert len(set(order[:, 0])) == min(steps, strips - 1)
    assert (order[-1] == order[-2]).all()


@pytest.mark.parametrize("backend", BACKENDS[2:])
def test_overlapping_strips_store_the_same_sums(backend):
    """Of 129 strips of 96 outputs, the last two share 32. Each of the two gets a copy of those rows for itself."""
    x, weight = normal(3, 8448), normal(12352, 8448)  # so many steps that most strips start apart
    weight[-128:-96] = weight[-32:] = weight[-96:-64]
    result = np.asarray(linear(x, weight, backend=backend))
    assert (result[:, -128:-96] == result[:, -96:-64]).all() and (result[:, -32:] == result[:, -96:-64]).all()


@needs_mosaic
@pytest.mark.parametrize("halves", [1, 2])
@pytest.mark.parametrize("width", [8, 64])
def test_every_even_launch_covers_its_weight_and_fits_in_shared_memory(halves, width):
    from kernels_pallas.projection.launch import plan_launch

    for outputs in range(64, 40000, 32):
        height, splits, depth, stages, _ = plan_launch(1, outputs, 8192, halves, width, clusters=True)
        assert height % 8 == 0 and height <= min(outputs, 192 if (halves, width) == (1, 64) else 128)
        assert 8192 % (splits * depth) == 0
        assert 2 * depth * (stages * (halves * height + max(18, width)) + 64) < 190 * 2**10


@needs_mosaic
@pytest.mark.parametrize(("outputs", "gated"), [(12352, False), (8224, False), (256, True)])
def test_add_norm_linear_lowers_for_cuda(outputs, gated):
    stream, weight = (jax.ShapeDtypeStruct((count, 2560), jnp.bfloat16) for count in (1, outputs))
    norm = AddNorm(stream, jnp.ones(2560), factor=1.0, eps=1e-6, offset=1.0)
    traced = add_norm_linear.trace(stream, norm, weight, gated=gated, upcoming=weight, backend="mosaic_gpu")
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@needs_mosaic
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "gated"),
    [(1, 1024, 2048, True), (16, 1024, 2048, True), (64, 18432, 2560, True), (9, 2560, 9216, False)],
)
def test_lowers_for_cuda(rows, outputs, inputs, gated):
    shapes = [jax.ShapeDtypeStruct((count, inputs), jnp.bfloat16) for count in (rows, outputs)]
    traced = linear.trace(*shapes, gated=gated, backend="mosaic_gpu")
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@needs_mosaic
@pytest.mark.parametrize("count", [114, 78, 16], ids=["PCIe", "H20", "MIG"])
def test_launches_follow_the_cards_own_multiprocessors(count, monkeypatch):
    from kernels_pallas.projection.launch import plan_launch

    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(platform="gpu", core_count=count)])
    assert plan_launch(1, 96 * count, 8192, 1, 24, clusters=False).height == 96  # one block on each
    for outputs in range(64, 40000, 32):
        height, splits, depth, stages, _ = plan_launch(1, outputs, 8192, 2, 8, clusters=True)
        assert height % 8 == 0 and height <= min(outputs, 128) and 8192 % (splits * depth) == 0
        assert 2 * depth * (stages * (2 * height + 18) + 64) < 190 * 2**10


@needs_mosaic
@pytest.mark.parametrize(
    ("kind", "backend", "prefetches"),
    [("H100 80GB HBM3", "mosaic_gpu", True), ("H200", "mosaic_gpu", False), ("H100 PCIe", "portable", False)],
)
def test_a_gemv_prefetches_only_where_that_gains(kind, backend, prefetches, monkeypatch):
    card = types.SimpleNamespace(platform="gpu", device_kind=f"NVIDIA {kind}", core_count=132)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    weight = jnp.zeros((64, 256), jnp.bfloat16)
    traced = jax.jit(lambda w: linear.__wrapped__(w[:1], w, upcoming=w, backend=backend)).trace(weight)
    assert ("inline_mgpu" in str(traced.jaxpr)) == prefetches


def test_an_accelerators_gradient_of_an_f32_product_stays_in_bfloat16(monkeypatch):
    monkeypatch.setattr(numerics, "on_accelerator", lambda: True)
    x, weight, above = normal(6, 64), normal(48, 64), normal(6, 48, dtype=np.float32)
    result, backward = jax.vjp(numerics.project, x, weight)
    assert result.dtype == jnp.float32 and relative_error(result, exact(x, weight, False)) < 1e-6
    expected = above @ weight.astype(np.float64), above.T @ x.astype(np.float64)
    assert all(relative_error(*pair) < 5e-3 for pair in zip(backward(above), expected, strict=True))
    products = [each for each in jax.make_jaxpr(backward)(above).eqns if each.primitive.name == "dot_general"]
    assert {operand.aval.dtype.name for each in products for operand in each.invars} == {"bfloat16"}
