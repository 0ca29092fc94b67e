import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.grouped_matmul import batched, grouped_matmul
from tests.kernels.backends import BACKENDS, needs_mosaic, relative_error

# The rows, and the size of each group.
ROUTINGS = {
    "decode": (4, [0, 1, 0, 0, 2, 0, 0, 1]),
    "ragged": (150, [70, 0, 1, 64, 3]),
    "one-group": (40, [0, 0, 0, 40, 0, 0, 0, 0, 0, 0, 0, 0]),
    "most-tiles": (27, [9, 9, 9, 0, 0, 0, 0]),
}


def problem(rows, sizes, dtype, inputs=384, outputs=128):
    """Unused matrices and rows hold NaN."""
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((rows, inputs)), rng.standard_normal((len(sizes), outputs, inputs))
    x[sum(sizes) :], w[np.array(sizes) == 0] = np.nan, np.nan
    return x.astype(dtype), w.astype(dtype), np.array(sizes, np.int32)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("routing", ROUTINGS)
def test_each_row_meets_its_own_matrix(routing, backend):
    x, w, sizes = problem(*ROUTINGS[routing], jnp.bfloat16)
    result, used = grouped_matmul(x, w, sizes, backend=backend), sizes.sum()
    expected = np.einsum("ri,roi->ro", x[:used].astype(float), w.astype(float).repeat(sizes, axis=0))
    assert relative_error(result[:used], expected) < 3e-3
    assert not np.asarray(result[used:], float).any()


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(("outputs", "inputs"), [(512, 384), (192, 64)])
def test_large_groups_are_read_and_written_where_they_lie(outputs, inputs, backend):
    """Groups start inside runs of eight rows, and fill several tiles or half of one. The unused rows fill two.

    The last group would fit one tile, but for where it starts.
    """
    sizes = [3, 0, 262, 1, 1, 125, 64, 3, 127] * (1 if backend == "interpret" else 40)
    x, w, sizes = problem(sum(sizes) + 203, sizes, jnp.bfloat16, inputs, outputs)
    result, ends = np.asarray(grouped_matmul(x, w, sizes, backend=backend), float), sizes.cumsum()
    for group in np.flatnonzero(sizes):
        own = slice(ends[group] - sizes[group], ends[group])
        assert relative_error(result[own], x[own].astype(float) @ w[group].astype(float).T) < 3e-3
    assert not result[ends[-1] :].any()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "routing", [*ROUTINGS.values(), (3000, [2500, 0, 65, 130, *[3] * 96])], ids=[*ROUTINGS, "skew"]
)
def test_the_accelerators_plain_version_on_any_device(routing, transposed):
    x, w, sizes = problem(*routing, np.float32, inputs=5, outputs=7)
    multiply = jax.jit(batched.multiply, static_argnums=(3, 4))
    result, used = multiply(x, w.mT if transposed else w, sizes, int(sizes.max()), transposed), sizes.sum()
    assert relative_error(result[:used], np.einsum("ri,roi->ro", x[:used], w.repeat(sizes, axis=0))) < 1e-6
    assert not np.asarray(result[used:]).any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rows", [0, 3])
def test_no_rows_in_any_group(rows, backend):
    result = grouped_matmul(*problem(rows, [0, 0], jnp.bfloat16), backend=backend)
    np.testing.assert_array_equal(np.asarray(result, float), np.zeros((rows, 128)))


@pytest.mark.parametrize("routing", ROUTINGS)
def test_gradients_match_those_of_a_gather(routing):
    x, w, sizes = problem(*ROUTINGS[routing], np.float32, inputs=5, outputs=7)
    used, groups = sizes.sum(), np.arange(len(sizes)).repeat(sizes)
    got = jax.grad(lambda x, w: jnp.sin(grouped_matmul(x, w, sizes)).sum(), (0, 1))(x, w)
    expected = jax.grad(lambda x, w: jnp.sin((x[:used, None] * w[groups]).sum(-1)).sum(), (0, 1))(
        jnp.array(x), jnp.array(w)
    )
    assert all(relative_error(*pair) < 1e-5 for pair in zip(got, expected, strict=True))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU adds its libraries' workspace")
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("rows", [8, 8192])
def test_memory_follows_the_rows_and_not_the_matrices(rows, dtype):
    def three_steps(x, w, sizes):  # in a loop, from which XLA could hoist a copy of the matrices
        return jax.lax.fori_loop(0, 3, lambda step, x: grouped_matmul(x, w, jnp.roll(sizes, step)), x)

    shape = jax.ShapeDtypeStruct
    program = jax.jit(three_steps).lower(
        shape((rows, 512), dtype), shape((256, 512, 512), dtype), shape((256,), jnp.int32)
    )
    assert program.compile().memory_analysis().temp_size_in_bytes < 4 * 512 * (4 * rows + 4 * 512)


@needs_mosaic
@pytest.mark.parametrize("rows", [8, 512, 65536])
def test_lowers_for_cuda(rows):
    shape = jax.ShapeDtypeStruct
    traced = jax.jit(functools.partial(grouped_matmul, backend="mosaic_gpu")).trace(
        shape((rows, 2048), jnp.bfloat16), shape((256, 1024, 2048), jnp.bfloat16), shape((256,), jnp.int32)
    )
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
