import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.paged_attention import TokenSplit, merge_parts, paged_attention, select, write_pages
from kernels_pallas.paged_attention.layout import as_values
from tests.kernels.backends import BACKENDS, needs_mosaic, relative_error

TOLERANCE = {jnp.float32: 1e-5, jnp.bfloat16: 6e-3, jnp.float16: 1e-3}


@dataclasses.dataclass
class Problem:
    """Each tile's queries are the last `count` tokens of a sequence of `length`."""

    lengths: tuple
    counts: tuple
    heads: int
    kv_heads: int
    dim: int
    page_size: int = 64
    dtype: type = jnp.bfloat16
    window: int | None = None
    has_sinks: bool = False
    value_dim: int | None = None  # if there is one, the pages hold latents

    def __post_init__(self):
        self.rng = np.random.default_rng(0)
        tiles, width = len(self.lengths), max(self.counts)
        self.queries = self._normal(tiles, width, self.heads, self.dim) * 2
        self.keys, self.values = self._normal(2, tiles, max(self.lengths), self.kv_heads, self.dim)
        self.sinks = 3 + 2 * self.rng.standard_normal(self.heads, np.float32) if self.has_sinks else None
        self.positions = np.full((tiles, width), -1, np.int32)
        for tile, (length, count) in enumerate(zip(self.lengths, self.counts, strict=True)):
            self.positions[tile, :count] = np.arange(length - count, length)

    def _normal(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype)

    def pool(self, split, rank):
        """One rank's shuffled pages, with NaN in every slot that holds no token."""
        columns = max(self.lengths) // self.page_size + 1
        table = np.full((len(self.lengths), columns), -1, np.int32)
        pages = np.full((table.size + 1, 2, self.kv_heads, self.page_size, self.dim), np.nan, self.dtype)
        free = list(self.rng.permutation(table.size) + 1)
        for tile, length in enumerate(self.lengths):
            mine = [p for p in range(length) if p // split.interleave % split.size == rank]
            for index, position in enumerate(mine):
                column, offset = divmod(index, self.page_size)
                if offset == 0:
                    table[tile, column] = free.pop()
                pages[table[tile, column], :, :, offset] = self.keys[tile, position], self.values[tile, position]
            if self.window:  # what lies before it has been freed
                dead = max(0, length - self.counts[tile] - self.window + 1) // self.page_size
                pages[table[tile, :dead]], table[tile, :dead] = np.nan, -1
        return pages[:, :1] if self.value_dim else pages, table

    def run(self, backend, split=None, rank=0, fp8=False):
        split = split or TokenSplit()
        if fp8:
            self.keys, self.values = (x.astype(jnp.float8_e4m3fn).astype(x.dtype) for x in (self.keys, self.values))
        pages, table = self.pool(split, rank)
        return paged_attention(
            self.queries.astype(self.dtype),
            pages.astype(jnp.float8_e4m3fn).view(np.uint8) if fp8 else pages,
            table,
            self.positions,
            window=self.window,
            sinks=self.sinks,
            value_dim=self.value_dim,
            split=split,
            rank=rank,
            backend=backend,
        )

    def check(self, output, lse):
        """Compares with a softmax in float64 over the unpaged keys."""
        expected = np.zeros(self.queries[..., : self.value_dim].shape)
        sinks = self.sinks.astype(float) if self.has_sinks else -np.inf
        expected_lse = np.full(self.queries.shape[:-1], sinks)
        for tile, query in np.argwhere(self.positions >= 0):
            seen = self.positions[tile, query] + 1
            keys, values = (
                x[tile, :seen][-(self.window or seen) :].astype(np.float64)
                for x in (self.keys, self.keys[..., : self.value_dim] if self.value_dim else self.values)
            )
            groups = self.queries[tile, query].astype(float).reshape(self.kv_heads, -1, self.dim)
            weights = np.exp(groups @ keys.transpose(1, 2, 0) / self.dim**0.5)  # [kv_heads, group, tokens]
            total = weights.sum(-1).ravel() + np.exp(sinks)
            expected[tile, query] = (weights @ values.swapaxes(0, 1)).reshape(self.heads, -1) / total[:, None]
            expected_lse[tile, query] = np.log(total)
        for tile, count in enumerate(self.counts):
            assert not np.asarray(output[tile, count:], np.float32).any()
            assert count == 0 or relative_error(output[tile], expected[tile]) < TOLERANCE[self.dtype]
        np.testing.assert_allclose(lse, expected_lse, atol=1e-4)


PROBLEMS = {
    "decode-64": ((1, 64, 0, 130), (1, 1, 0, 1), 9, 3, 64),
    "decode-128": ((65, 200), (1, 1), 8, 2, 128),
    "decode-256": ((63, 129), (1, 1), 4, 1, 256),
    "verify": ((4, 66, 131), (4, 4, 2), 6, 1, 128),
    "prefill-64": ((64, 101, 0), (64, 37, 0), 3, 1, 64),
    "prefill-128": ((150, 7), (40, 7), 4, 2, 128),
    "prefill-256": ((128, 70), (64, 64), 2, 1, 256),
    "large-pages": ((300, 129), (2, 1), 2, 1, 64, 128),
    "float16": ((70, 3), (3, 3), 2, 2, 64, 64, jnp.float16),
    # With a window, and then with sinks
    "gpt-oss": ((1, 700, 0, 192), (1, 1, 0, 1), 6, 2, 64, 64, jnp.bfloat16, 128, True),
    "window-verify-96": ((3, 450), (3, 4), 1, 1, 96, 128, jnp.bfloat16, 200),
    "window-prefill": ((383, 40), (64, 40), 3, 1, 128, 64, jnp.bfloat16, 37, True),
    "verify-512": ((5, 130), (2, 2), 2, 1, 512, 64, jnp.bfloat16, None, True),
    "latent": ((1, 0, 170), (1, 0, 1), 20, 1, 576, 128, jnp.bfloat16, None, False, 512),
    "latent-verify": ((66,), (4,), 20, 1, 576, 64, jnp.bfloat16, None, False, 512),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", PROBLEMS)
def test_matches_dense_attention(name, backend):
    problem = Problem(*PROBLEMS[name])
    problem.check(*problem.run(backend))


@pytest.mark.parametrize("accelerator", [False, True])
@pytest.mark.parametrize(("window", "counts"), [(1, (1, 1, 0, 1)), (130, (1, 4, 0, 3)), (37, (1, 70, 0, 31))])
def test_a_window_reads_only_its_own_pages(monkeypatch, window, counts, accelerator):
    monkeypatch.setattr("kernels_pallas.paged_attention.plain.on_accelerator", lambda: accelerator)
    problem = Problem((1, 700, 0, 259), counts, 2, 1, 8 + 8 * accelerator, 16, window=window)  # a trace of its own
    problem.check(*problem.run("plain"))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["decode-64", "verify", "prefill-256", "float16", "window-verify-96", "verify-512"])
def test_an_fp8_cache_gives_attention_over_the_rounded_keys_and_values(name, backend):
    problem = Problem(*PROBLEMS[name])
    problem.check(*problem.run(backend, fp8=True))


def test_an_fp8_cache_rounds_saturates_and_keeps_nan():
    keys = np.array([0.3, -1e-3, 447, 500, -np.inf, np.nan], np.float32).reshape(1, 1, 1, 6)
    pages = write_pages(
        jnp.zeros((1, 2, 1, 1, 6), jnp.uint8), keys, -keys, np.zeros((1, 1), int), np.zeros((1, 1), int)
    )
    expected = np.array([0.3125, -(2.0**-9), 448, 448, -448, np.nan])
    np.testing.assert_array_equal(as_values(pages, jnp.float32).reshape(2, 6), [expected, -expected])


@pytest.mark.parametrize("page_size", [1, 3, 16, 256])
def test_plain_version_takes_any_page_size_in_float32(page_size):
    problem = Problem((1, 300, 0, 129, 5), (1, 3, 0, 2, 3), 6, 2, 24, page_size, jnp.float32)
    problem.check(*problem.run("plain"))


@pytest.mark.parametrize("turn_bytes", [2**27, 1], ids=["at once", "in turns"])
@pytest.mark.parametrize("counts", [(1, 3, 0), (40, 3, 0)], ids=["decode", "prefill"])
def test_the_accelerators_plain_version_on_any_device(counts, turn_bytes, monkeypatch):
    monkeypatch.setattr("kernels_pallas.paged_attention.plain.on_accelerator", lambda: True)
    monkeypatch.setattr("kernels_pallas.paged_attention.plain.TURN_BYTES", turn_bytes)
    problem = Problem((700, 129, 0), counts, 4, 2, 8, 16, jnp.float32)
    attend = jax.jit(lambda *arrays: paged_attention.__wrapped__(*arrays))  # so that it is traced anew
    problem.check(*attend(problem.queries, *problem.pool(TokenSplit(), 0), problem.positions))


@pytest.mark.parametrize("backend", BACKENDS)
def test_long_ragged_batch(backend):
    """More steps per thread block than it has stages, so that buffers are reused."""
    tiles = 3 if backend == "interpret" else 140
    lengths = (650, *np.random.default_rng(1).integers(1, 650, tiles - 1))
    problem = Problem(lengths, (1,) * tiles, 4, 1, 256)
    with pytest.MonkeyPatch.context() as patch:
        if backend == "interpret":
            patch.setattr("kernels_pallas.hopper.multiprocessors", lambda: 6)
        problem.check(*problem.run(backend))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("split", "shape"),
    [
        (TokenSplit(2, 1), {"dim": 64, "has_sinks": True}),
        (TokenSplit(4, 8), {"dim": 128}),
        (TokenSplit(2, 8), {"dim": 576, "value_dim": 512}),
    ],
    ids=["sinks", "four", "latent"],
)
def test_dcp_ranks_merge_to_the_unsplit_result(split, shape, backend):
    problem = Problem((1, 9, 150), (1, 3, 4), 2, 1, **shape)  # the short ones leave some ranks empty
    outputs, lses = zip(*(problem.run(backend, split, rank) for rank in range(split.size)), strict=True)
    problem.check(*merge_parts(jnp.stack(outputs), jnp.stack(lses)))


@pytest.fixture
def small_card(backend, monkeypatch):
    """Sets the count of multiprocessors, so that a few tiles get the launch that many get on a real card."""

    def shrink(multiprocessors):
        if backend != "plain":
            monkeypatch.setattr("kernels_pallas.hopper.multiprocessors", lambda: multiprocessors)

    paged_attention.clear_cache()
    yield shrink
    paged_attention.clear_cache()


# Each has more jobs than a card of three has thread blocks.
FULL_PREFILLS = {
    "odd-group-64": ((450, 101, 0, 128), (64, 37, 0, 64), 3, 1, 64),
    "two-kv-heads-128": ((7, 390, 256), (7, 64, 64), 4, 2, 128),
    "256": ((64, 0, 300, 192), (64, 0, 64, 20), 4, 1, 256),
    "large-pages-float16": ((330, 129), (64, 1), 4, 1, 64, 192, jnp.float16),
    "window-and-sinks": ((510, 20, 0), (64, 20, 0), 3, 1, 64, 64, jnp.bfloat16, 150, True),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", FULL_PREFILLS)
def test_prefill_that_fills_the_card(name, backend, small_card):
    small_card(3)
    problem = Problem(*FULL_PREFILLS[name])
    if backend != "plain":
        from kernels_pallas.paged_attention.mosaic_gpu_prefill import suits

        assert suits(problem.queries.shape, problem.kv_heads, 1.0, backend == "interpret")
    problem.check(*problem.run(backend))


@pytest.mark.parametrize("backend", BACKENDS)
def test_prefill_that_fills_the_card_merges_over_dcp_ranks(backend, small_card):
    small_card(2)
    split = TokenSplit(2, 8)
    problem = Problem((64, 5, 600), (64, 5, 64), 2, 1, 64)  # the second rank has nothing for the first 8 tokens
    outputs, lses = zip(*(problem.run(backend, split, rank) for rank in range(split.size)), strict=True)
    problem.check(*merge_parts(jnp.stack(outputs), jnp.stack(lses)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("multiprocessors", "dim"), [(2, 64), (4, 256), (7, 128)], ids=["waves", "pairs", "splits"])
def test_ragged_decoding_that_fills_the_card(multiprocessors, dim, backend, small_card):
    """Two pairs of these lengths are short enough to share thread blocks, one is not, and one length is left over."""
    small_card(multiprocessors)
    problem = Problem((70, 600, 0, 250, 130, 65, 200), (1, 2, 0, 1, 2, 1, 1), 2, 1, dim)
    problem.check(*problem.run(backend))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fp8", [False, True])
def test_latents_that_fill_the_card(fp8, backend, small_card):
    """With no splits, so that a block reuses its stages."""
    small_card(2)
    problem = Problem((70, 0, 300), (2, 0, 1), 5, 1, 576, value_dim=512)
    problem.check(*problem.run(backend, fp8=fp8))


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_the_most_splits_merge_in_one_kernel(backend):
    from kernels_pallas.paged_attention.mosaic_gpu_merge import MAX_SPLITS, merge_splits

    rng = np.random.default_rng(0)
    outputs = rng.standard_normal((MAX_SPLITS, 1, 1, 8, 128)).astype(jnp.bfloat16)
    lses = 100 + 2 * rng.standard_normal((MAX_SPLITS, 1, 1, 64), np.float32)
    for empty in (np.s_[1::2], np.s_[:, :, :, 2]):
        outputs[empty], lses[empty] = 0, -np.inf
    output, lse = merge_splits(outputs, lses, 3, interpret=backend == "interpret")
    weights = np.exp(lses[..., :2].astype(np.float64))
    expected = (outputs[:, :, :, :2].astype(np.float64) * (weights / weights.sum(0))[..., None]).sum(0)
    assert relative_error(output[:, :, :2], expected) < TOLERANCE[jnp.bfloat16] and not output[0, 0, 2].any()
    np.testing.assert_allclose(lse[0, 0], [*np.log(weights.sum(0))[0, 0], -np.inf], atol=1e-4)


def test_merging_empty_parts_and_then_a_real_one():
    output, lse = merge_parts(jnp.zeros((2, 1, 3)), jnp.full((2, 1), -jnp.inf))
    assert output.tolist() == [[0, 0, 0]] and lse.tolist() == [-np.inf]
    output, lse = merge_parts(jnp.stack([output, jnp.array([[1.0, 2, 3]])]), jnp.stack([lse, jnp.array([-7.0])]))
    assert output.tolist() == [[1, 2, 3]] and lse.tolist() == [-7]


@pytest.mark.parametrize("split", [TokenSplit(), TokenSplit(2, 1), TokenSplit(2, 2), TokenSplit(3, 4)], ids=str)
def test_writes_fill_the_owners_slots_and_no_others(split):
    problem = Problem((11, 30, 0), (11, 30, 0), 2, 2, 8, page_size=4, dtype=jnp.float32)
    for rank in range(split.size):
        expected, table = problem.pool(split, rank)
        blank = jnp.full_like(expected, jnp.nan)
        written = write_pages(blank, problem.keys, problem.values, table, problem.positions, split=split, rank=rank)
        np.testing.assert_array_equal(written, expected)


@needs_mosaic
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(("tiles", "width"), [(8, 1), (8, 4), (100, 1), (200, 1), (2, 64), (8, 64)])
@pytest.mark.parametrize("stored", [jnp.bfloat16, jnp.uint8])
def test_lowers_for_cuda(tiles, width, dim, stored):
    shape = jax.ShapeDtypeStruct
    traced = jax.jit(functools.partial(paged_attention, backend="mosaic_gpu")).trace(
        shape((tiles, width, 12, dim), jnp.bfloat16),
        shape((100, 2, 2, 64, dim), stored),
        shape((tiles, 32), jnp.int32),
        shape((tiles, width), jnp.int32),
    )
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@needs_mosaic
@pytest.mark.parametrize(
    ("queries", "pages", "options"),
    [
        ((1, 1, 64, 64), (2, 8), {"window": 128, "sinks": np.zeros(64, np.float32)}),
        ((8, 64, 64, 64), (2, 8), {"window": 128, "sinks": np.zeros(64, np.float32)}),
        ((1, 1, 32, 96), (2, 32), {"window": 2047}),
        ((1, 4, 32, 512), (2, 4), {}),
        ((1, 1, 20, 576), (1, 1), {"value_dim": 512}),
    ],
    ids=["gpt-oss", "gpt-oss prefill", "Phi-3", "Gemma 4", "GLM"],
)
@pytest.mark.parametrize("stored", [jnp.bfloat16, jnp.uint8])
def test_the_other_families_lower_for_cuda(queries, pages, options, stored):
    shape = jax.ShapeDtypeStruct
    traced = jax.jit(functools.partial(paged_attention, backend="mosaic_gpu", **options)).trace(
        shape(queries, jnp.bfloat16),
        shape((100, *pages, 64, queries[-1]), stored),
        shape((queries[0], 32), jnp.int32),
        shape(queries[:2], jnp.int32),
    )
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def gpu(capability):
    return types.SimpleNamespace(platform="gpu", compute_capability=capability, device_kind=f"GPU {capability}")


SUPPORTED = {"dtype": jnp.bfloat16, "head_dim": 128, "page_size": 64}


@needs_mosaic
def test_auto_takes_the_kernel_on_hopper():
    assert select("auto", gpu("9.0"), **SUPPORTED).backend == "mosaic_gpu"
    assert select("plain", gpu("9.0"), **SUPPORTED).backend == "plain"


@pytest.mark.parametrize(
    ("capability", "change", "reason"),
    [
        ("7.5", {}, "from the A100 on"),
        ("gfx942", {}, "from the A100 on"),
        pytest.param("8.0", {"fp8": True}, "FP8 cache", marks=needs_mosaic),
        pytest.param("10.0", {"head_dim": 512}, "up to 256, not 512", marks=needs_mosaic),
        pytest.param("12.0", {"head_dim": 80}, "not 80", marks=needs_mosaic),
        pytest.param("9.0", {"dtype": jnp.float32}, "float32", marks=needs_mosaic),
        pytest.param("9.0", {"head_dim": 80}, "not 80", marks=needs_mosaic),
        pytest.param("9.0", {"page_size": 16}, "not 16", marks=needs_mosaic),
    ],
)
def test_an_obstacle_is_autos_reason_and_an_explicit_requests_error(capability, change, reason):
    choice = select("auto", gpu(capability), **SUPPORTED | change)
    assert choice.backend == "plain" and reason in choice.reason
    with pytest.raises(ValueError, match=reason):
        select("pallas", gpu(capability), **SUPPORTED | change)
