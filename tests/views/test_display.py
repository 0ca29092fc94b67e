"""Objects show themselves briefly, whatever their leaves are, and text stays text."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfer as ji
from tests.engine.audit import LENGTH, greedy
from tests.tiny import Reference, random_tokens
from tests.views.markup import Page

HOSTILE = '\n</pre></td><script>alert(1)</script> <img src=x onerror="x"> &amp; $x^2$ {0} \\(y\\)'


class Tables(ji.Drafter):
    tables: list


@pytest.fixture(scope="module")
def pytrees(drafting):
    inputs = random_tokens(1, LENGTH), [9], jax.random.key(0)
    generation = ji.start_generation(drafting, *inputs, page_size=4, num_speculative_tokens=3)
    cache, step = ji.prefill(drafting, ji.init_cache(drafting, num_seqs=1, max_model_len=LENGTH), *inputs[:2])
    work = ji.dispatch(
        np.ones((40, 50)), np.ones((40, 2), int), num_experts=4, max_dispatch_tokens_per_rank=40, axis_name=None
    )
    sampling = ji.pack_sampling(ji.SamplingParams(), batch=500)
    groups = cache.groups["recurrent"], drafting.layers
    drafter = Tables([np.ones((20, 20)), np.ones(30)])
    return [drafting, cache, step, generation, generation.output, generation.plan, work, sampling, drafter, *groups]


def assert_brief(value):
    assert len(repr(value)) < 230 and "\n" not in repr(value) and "Array" not in repr(value), repr(value)
    if hasattr(value, "_repr_html_"):
        assert 0 < len(Page(value).text) < 500 and "Array" not in Page(value).text


def deleted(leaf):
    copy = jax.device_put(np.array(leaf))
    copy.delete()
    return copy


@pytest.mark.parametrize(
    "change",
    [
        lambda leaf: leaf,
        np.asarray,
        deleted,
        lambda leaf: np.stack([leaf] * 2),  # as under vmap or scan
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype),
        lambda leaf: None,
        lambda leaf: "frozen",
        lambda leaf: leaf.ndim == 1,
    ],
    ids=["arrays", "numpy", "donated", "stacked", "shapes", "none", "labels", "mask"],
)
def test_no_view_dumps_arrays_or_fails(pytrees, change, no_compilation):
    for tree in pytrees:
        changed = jax.tree.map(change, tree)
        with no_compilation():
            assert_brief(changed)


def test_views_under_jit(pytrees):
    jax.eval_shape(lambda trees: [assert_brief(tree) for tree in trees] and 0, pytrees)


def test_the_facts_are_right(pytrees, with_mtp):
    model, cache, step, _, _, plan, *_ = pytrees
    count = sum(weight.numel() for weight in Reference(with_mtp()).model.parameters())
    assert repr(model) == f"Model(qwen3_5_moe, 3 layers, {count:,} parameters, float32)"
    assert ["layers", "2 of GatedDeltaNet + MoE, 1 of Attention + MoE"] in Page(model).rows
    assert repr(cache) == "Cache(groups=['full_attention', 'recurrent'], lengths=[9], max_model_len=64, page_size=64)"
    assert ["full_attention", "1", "64", "1", "1 of 1", f"{2 * 2 * 64 * 32 * 4 / 1000:.1f} kB"] in Page(cache).rows
    assert repr(step) == "StepOutput(logits=float32[1, 211], status=OK)"
    assert repr(step.replace(status=jnp.array([0, 4, 0]))).endswith("status=2 OK, 1 TOO_LONG)")
    assert ["draft_attention", "[3]", "[1]"] in Page(plan).rows
    assert repr(ji.SamplingParams(top_k=3, stop="a")) == "SamplingParams(top_k=3, stop=('a',))"
    placement = ji.plan_placement("Qwen3.5-397B-A17B", ep=8, tp=4)
    assert ["weights", f"{placement.weight_bytes / 1e9:.1f} GB"] in Page(placement).rows
    assert [row[0] for row in Page(placement).rows[6:]] == [each.name for each in placement.replicated]


def test_a_generations_rows(pytrees):
    output = pytrees[4].replace(tokens=np.arange(32)[None], lengths=np.array([3]), stopped=np.array([True]))
    assert Page(output).rows[-1] == ["0", "[0, 1, 2]", "3", "0", "stop token", "0 of 0"]
    assert Page(output.replace(lengths=np.array([32]), stopped=np.array([False]))).rows[-1][4] == "length"
    assert Page(output.replace(status=np.array([6]))).rows[-1][4] == "NON_FINITE_LOGITS"


def test_an_llm_and_its_results(engine):
    llm = engine()
    results = llm.generate([[5, 6, index] for index in range(23)], greedy(3), progress=False)
    assert ["drafts", "3 from MTPDrafter"] in Page(llm).rows and ["generated tokens", "69"] in Page(llm.stats()).rows
    assert Page(llm.kernels).rows[1:] == [[op, each.backend, each.reason] for op, each in llm.kernels.items()]
    rows = Page(results).rows
    assert [row[2] for row in rows[1:-1]] == [each.text for each in results[:20]] and rows[-1] == ["and 3 more"]

    assert results == list(results) == pickle.loads(pickle.dumps(results)) and isinstance(results, list)
    assert jax.tree.map(lambda each: each.prompt_index, results) == list(range(23))
    results.append("the user's own")
    assert results._repr_html_() is None
    llm.close()
    assert repr(llm).startswith("LLM(Model(qwen3_5_moe") and Page(llm).rows


def test_a_repeated_call_gives_equal_results(engine):
    llm = engine()
    (first,), (second,) = (llm.generate([5, 6], greedy(1)) for _ in range(2))
    assert (first.request_id, first.num_cached_tokens) != (second.request_id, second.num_cached_tokens)
    assert first == dataclasses.replace(second, logprobs=first.logprobs) != dataclasses.replace(first, token_ids=[])


@pytest.mark.parametrize(
    ("progress", "terminal", "shown"),
    [(None, False, False), (None, True, True), (True, False, True), (False, True, False)],
)
def test_a_progress_bar_stays_out_of_logs(engine, capsys, monkeypatch, progress, terminal, shown):
    monkeypatch.setattr("jaxinfer.engine.calls.PROGRESS_DELAY", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    engine().generate([[5], [6]], greedy(1), progress=progress)
    assert ("2/2" in capsys.readouterr().err) == shown


def test_text_stays_text(engine, tokenizer):
    results = engine().generate([5], greedy(2))
    results[0] = completion = dataclasses.replace(results[0], text=HOSTILE)
    for shown in (completion, results, ji.viz.show_drafts(completion, tokenizer)):
        assert Page(shown).verbatim == HOSTILE  # in a <pre>, which MathJax skips
    assert "\\x1b[2J" in repr(ji.viz.show_drafts(dataclasses.replace(completion, text="\x1b[2J"), tokenizer))
    assert len(repr(dataclasses.replace(completion, text="long " * 999))) < 130
    assert len(repr(dataclasses.replace(completion, text=None, token_ids=[1] * 999))) < 130
