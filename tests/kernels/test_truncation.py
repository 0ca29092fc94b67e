"""Top-k, top-p and min-p against a sort in NumPy, at vocabularies large enough for every round of the search."""

import itertools
from unittest import mock

import jax
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer.sampling.sampler import shape_logits
from kernels_pallas.truncation import plain
from kernels_pallas.truncation.plain import CANDIDATES
from tests.kernels.backends import BACKENDS

VOCAB = 50_257  # not a multiple of any block size
COMPILED = BACKENDS[::2]  # the interpreter would take minutes over so many rows
shape = jax.jit(shape_logits, static_argnums=3)


def by_sorting(logits, params):
    """The depths, and which tokens must and may stay: float32 sums leave a sliver of doubt about top-p."""
    depth = (logits.max() - logits) / np.float32(params.temperature)
    ordered = np.sort(depth)
    if 0 < params.top_k < len(logits):
        ordered = ordered[ordered <= ordered[params.top_k - 1]]
    mass = np.cumsum(np.exp(-ordered.astype(np.float64)))

    def kept(slack):
        last = np.searchsorted(mass, (params.top_p + slack) * mass[-1]) if params.top_p < 1 else -1
        return (depth <= ordered[last]) & (depth < np.inf) & (np.exp(-depth.astype(np.float64)) >= params.min_p)

    return depth, kept(-1e-6), kept(1e-6)


def check(logits, params, backend):
    logits = np.broadcast_to(logits, (len(params), logits.shape[-1])).astype(np.float32)
    shaped = np.asarray(shape(logits, ji.pack_sampling(params), np.ones(len(params), bool), backend))
    for row, got, each in zip(logits, shaped, params, strict=True):
        depth, must, may = by_sorting(row, each)
        kept = got != -np.inf
        assert kept[must].all() and may[kept].all(), f"{each} keeps {kept.sum()}, not {must.sum()}"
        np.testing.assert_allclose(got[kept], -depth[kept], rtol=1e-6)
    return shaped


def make_logits(kind, vocab=VOCAB):
    rng = np.random.default_rng(0)
    normal = rng.standard_normal(vocab)
    spikes = np.zeros(vocab)
    spikes[rng.choice(vocab, 10, replace=False)] = np.linspace(1, 3, 10)
    return {
        "peaked": normal * 5,
        "flat": normal * 0.5,
        "ties": np.round(normal * 8) / 2,
        "plateau": spikes,  # the ties reach far past the candidates, and hold most of the mass
        "equal": np.zeros(vocab),
        "ascending": np.sort(normal * 3),  # the best share a few blocks, and the last block is short
        "negative": normal * 3 - 100,
        "few finite": np.where(spikes > 0, normal, -np.inf),
        "half finite": np.where(rng.random(vocab) < 0.5, normal * 3, -np.inf),
    }[kind].astype(np.float32)


def grid(top_ks, top_ps):
    temperatures, min_ps = itertools.cycle([1, 0.5, 2]), itertools.cycle([0, 0, 0, 0, 0, 0, 0.01])
    return [
        ji.SamplingParams(temperature=next(temperatures), top_k=k, top_p=p, min_p=next(min_ps))
        for k, p in itertools.product(top_ks, top_ps)
    ]


MIXED = grid([0, 1, 20, CANDIDATES - 1, CANDIDATES, CANDIDATES + 1, 3000, 10**6], [1, 1e-4, 0.55, 0.93])


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize(
    "kind", ["peaked", "flat", "ties", "plateau", "equal", "ascending", "negative", "few finite", "half finite"]
)
def test_a_mixed_batch_keeps_what_a_sort_keeps(kind, backend):
    check(make_logits(kind), MIXED, backend)


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("vocab", [12, CANDIDATES, CANDIDATES + 1, 1025])
def test_small_vocabularies(vocab, backend):
    check(make_logits("ties", vocab), MIXED, backend)


@pytest.mark.parametrize("backend", COMPILED)
def test_rows_that_differ_at_the_largest_vocabulary(backend):
    logits = np.stack([make_logits(kind, 248_320) for kind in ("peaked", "ties", "plateau", "ascending")])
    check(logits, grid([50, CANDIDATES], [1, 0.9]), backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_best_tokens_may_lie_anywhere(backend):
    """In the kernel's terms: where its last two chunks overlap, at the very end, and all in one lane."""
    logits = np.tile(make_logits("peaked", 34_000), (4, 1))
    for row, places in enumerate([np.s_[32_000:32_012], np.s_[-12:], np.s_[5:12_000:1024], np.s_[5:12_000:1024]]):
        logits[row, places] = 30 + np.arange(12) / 8
    settings = [{"top_k": 8}, {"top_p": 0.8}, {"top_k": 5, "top_p": 0.9}, {"top_p": 0.8, "temperature": 2}]
    check(logits, [ji.SamplingParams(**each) for each in settings], backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_extreme_temperatures(backend):
    params = [ji.SamplingParams(temperature=each, top_k=7, top_p=0.5) for each in (1e-30, 1e30)]
    assert (check(make_logits("peaked", 2000), params, backend) > -np.inf).sum(axis=1).tolist() == [1, 4]


@pytest.mark.parametrize("backend", COMPILED)
def test_a_row_does_not_depend_on_its_neighbours(backend):
    logits = make_logits("peaked")
    together = check(logits, MIXED, backend)
    for row, params in enumerate(MIXED):
        np.testing.assert_array_equal(check(logits, [params], backend)[0], together[row])


def test_usual_settings_need_no_plain_bisection(monkeypatch):
    broken = mock.Mock(side_effect=lambda depth, weights, target: np.full(target.shape, -1, np.float32))
    monkeypatch.setattr(plain, "_bisect", broken)
    usual = [*grid([1, 20, CANDIDATES], [1, 0.9]), *grid([0], [1, 0.5])]
    for kind in ("peaked", "ties", "few finite"):
        check(make_logits(kind, VOCAB + 1), usual, "plain")  # a size that no other test has traced, or will
    assert broken.called, "an earlier trace was reused"


@pytest.mark.parametrize("backend", BACKENDS)
def test_unmarked_rows_are_left_whole_and_bad_rows_spoil_no_other(backend):
    logits = np.tile(make_logits("peaked"), (6, 1))
    logits[1:4, 777], logits[4] = (np.nan, -np.nan, np.inf), -np.inf
    params = ji.SamplingParams(temperature=0.5, top_k=5, top_p=0.9)
    shaped = np.asarray(shape(logits, ji.pack_sampling(params, batch=6), np.arange(6) > 0, backend))
    np.testing.assert_array_equal(shaped[0], logits[0] - logits[0].max())
    assert not np.isnan(shaped).any()
    np.testing.assert_array_equal(shaped[5], check(logits[5], [params], backend)[0])
