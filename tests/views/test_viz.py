"""What is drawn is read back from each figure, and compared with counts made by hand."""

import dataclasses
import itertools
import subprocess
import sys

import jax
import matplotlib.style
import numpy as np
import pytest
from matplotlib.colors import to_rgb

import jaxinfer as ji
from jaxinfer import viz
from tests.engine.audit import greedy, solo
from tests.speculation.scripted import scripted
from tests.tiny import random_tokens
from tests.views.markup import Page

PROMPT = random_tokens(8).tolist()


def panels(figure):
    assert figure._repr_png_().startswith(b"\x89PNG")
    return {axes.get_title("left").partition(",")[0]: axes for axes in figure.axes}


def cells(axes, layer):
    """By row and column, the share of the cell that a layer covers."""
    (collection,) = (each for each in axes.collections if each.get_gid() == layer)
    boxes = (path.get_extents() for path in collection.get_paths())
    return {(round(box.y0 + 0.42), round(box.x0 + 0.46)): round(box.width / 0.92, 3) for box in boxes}


def heights(axes):
    return [bar.get_height() for bar in axes.patches]


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_pages_by_owner_and_rank(drafting):
    model = ji.reshard(drafting, ji.make_mesh(dcp=2))
    cache = ji.init_cache(model, num_seqs=2, max_model_len=16, page_size=4, dcp_interleave=2)
    drawn = panels(viz.plot_pages(ji.prefill(model, cache, random_tokens(2, 11), [11, 1])[0]))
    pages, states = drawn["full_attention"], drawn["recurrent"]
    # Positions 8 and 9 are on rank 0, and 10 is on rank 1.
    assert cells(pages, "tokens") == {(0, 0): 1, (1, 0): 1, (0, 1): 0.5, (1, 1): 0.25, (2, 0): 0.25, (3, 0): 0}
    assert pages.get_yticklabels()[3].get_text() == "sequence 1, rank 1"
    assert cells(states, "tokens") == {(0, 0): 1, (1, 0): 1} and "DCP size 1" in states.get_title("left")
    assert not cells(pages, "shared") and not cells(pages, "lookahead")


def test_pages_of_an_engine_on_a_full_hit(engine):
    llm = engine()
    assert "no request" in panels(viz.plot_pages(llm))["recurrent"].texts[0].get_text()
    llm.generate(PROMPT, greedy(1))
    stream = llm.stream(PROMPT, greedy(9, n=2))
    assert next(stream).num_cached_tokens == 7
    drawn = panels(viz.plot_pages(llm))
    assert cells(drawn["draft_attention"], "lookahead").keys() == {(0, 2), (1, 2)}
    assert [label.get_text()[-10:] for label in drawn["recurrent"].get_yticklabels()] == [", sample 0", ", sample 1"]
    assert not cells(drawn["full_attention"], "lookahead") and not cells(drawn["recurrent"], "shared")
    for axes in (drawn["full_attention"], drawn["draft_attention"]):
        numbers = {tuple(map(int, text.get_position()[::-1])): text.get_text() for text in axes.texts}
        same = {(row, column) for row, column in numbers if numbers[row, column] == numbers[1 - row, column]}
        assert cells(axes, "shared").keys() == same >= {(0, 0), (1, 0)}
        assert len(axes.lines[0].get_xdata()) == 4  # both rows' full pages


@pytest.mark.parametrize("style", ["default", "dark_background"])
def test_pages_stand_out_in_any_theme(engine, style):
    def contrast(first, second):
        return abs(np.mean(to_rgb(first)) - np.mean(to_rgb(second)))

    llm = engine()
    stream = llm.stream(PROMPT, greedy(9, n=2))
    next(stream)
    with matplotlib.style.context(style):
        axes = panels(viz.plot_pages(llm))["full_attention"]
    layers = {each.get_gid(): each for each in axes.collections}
    assert contrast(axes.texts[0].get_color(), layers["tokens"].get_facecolor()[0]) > 0.5
    for mark in (layers["held"].get_edgecolor()[0], layers["shared"].get_edgecolor()[0], axes.lines[0].get_color()):
        assert contrast(mark, axes.get_facecolor()) > 0.5


def test_experts_against_the_capacity(drafting):
    load = np.array([[3, 3, 3, 3, 3, 3, 3, 3], [8, 0, 1, 7, 8, 0, 0, 0]])  # 8 tokens with 3 choices

    def drawn(**options):
        return [
            (heights(axes), axes.lines[0].get_ydata()[0]) for axes in panels(viz.plot_experts(load, **options)).values()
        ]

    assert drawn(model=drafting, ep=4) == [(load[1].tolist(), 8), ([8, 8, 8, 0], 16)]
    assert drawn(top_k=3, ep=2, layer=0, max_dispatch_tokens_per_rank=5) == [([3] * 8, 10), ([12, 12], 30)]
    assert drawn(top_k=3, ep=2, max_dispatch_tokens_per_rank=3)[0][1] == 12  # it took two dispatches
    assert drawn(top_k=3, ep=2, max_dispatch_tokens_per_rank=3, num_dispatches=1)[0][1] == 6  # and one overflows


def test_large_cases_stay_legible(hybrid):
    def assert_labels_apart(figure):
        for axes in panels(figure).values():
            boxes = [text.get_window_extent() for text in axes.texts if text.get_text()]
            assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
        return figure.axes

    load = np.random.default_rng(0).integers(900, 1100, 256)
    for axes in assert_labels_apart(viz.plot_experts(load * 100, top_k=2, ep=32)):
        assert max(heights(axes)) > 0.7 * axes.get_ylim()[1] and "off the scale" in axes.texts[-1].get_text()
    counts = {"drafted_by_position": [900_000] * 8, "accepted_by_position": [800_000] * 8}
    stats = dataclasses.replace(ji.LLM(hybrid).stats(), **counts)
    assert assert_labels_apart(viz.plot_acceptance(dict.fromkeys("ab", stats)))[0].texts[0].get_text() == "89%"

    for name in ("head trained for {} epochs on the long corpus", "W" * 20 + "{}", "{} and more" * 30):
        figure = viz.plot_acceptance({name.format(*[index] * 30): stats for index in range(6)})
        figure.draw_without_rendering()
        assert all(figure.bbox.contains(*corner) for corner in figure.legends[0].get_window_extent().corners())
        assert figure.axes[0].get_window_extent().height > 2 * figure.dpi

    cache = ji.init_cache(hybrid, num_seqs=2, max_model_len=200, page_size=4)
    pages, slots = assert_labels_apart(viz.plot_pages(ji.prefill(hybrid, cache, random_tokens(2, 200), [200, 3])[0]))
    assert pages.get_xlim()[1] > 49 and slots.get_xlim()[1] < 8


@pytest.mark.slow
def test_drafts_in_the_text_and_by_position(drafting, engine, tokenizer):
    (tokens,) = solo(drafting, PROMPT, greedy(12))
    drafter = scripted([PROMPT + tokens + [0] * 44], [2, 0, 3, 1])
    expected = [False, True, True, False, False, True, True, True, False, True, False, False]
    llm = engine(drafter=drafter, max_num_seqs=1)
    (completion,) = llm.generate(PROMPT, greedy(12))
    output = ji.generate(
        drafting, [PROMPT], [8], jax.random.key(0), max_new_tokens=12, num_speculative_tokens=3, drafter=drafter
    )
    assert completion.accepted_mask == output.accepted_mask[0].tolist() == expected
    assert [flag for piece in llm.stream(PROMPT, greedy(12)) for flag in piece.accepted_mask] == expected

    pairs = itertools.groupby(zip(tokens, expected, strict=True), lambda pair: pair[1])
    runs = [[tokenizer.decode([token for token, _ in run]), accepted] for accepted, run in pairs]
    for source in (completion, output):
        assert Page(viz.show_drafts(source, tokenizer)).spans == [run for run in runs if run[0]]
    figure = viz.plot_acceptance({"$a^{$": output, "_b": llm})
    assert heights(*panels(figure).values()) == pytest.approx([3 / 4, 2 / 4, 1 / 3] * 2)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["$a^{$", "_b"]


def test_a_character_of_several_tokens_stays_whole(smollm, engine):
    tokenizer, blank = ji.load_tokenizer(smollm), engine().generate([5], greedy(1))[0]
    tokens = tokenizer.encode("a 🦉 b")
    assert len(tokens) > 4
    mask = [index % 2 == 0 for index in range(len(tokens))]
    shown = viz.show_drafts(dataclasses.replace(blank, text=None, token_ids=tokens, accepted_mask=mask), tokenizer)
    assert Page(shown).verbatim == "a 🦉 b" and repr(shown).startswith("[a] ")


def test_pool_use_over_a_run(engine):
    llm = engine()
    with llm.record() as history, llm.record() as twin:
        llm.generate(random_tokens(6, 8), greedy(26), progress=False)
    count = len(history)
    llm.generate(PROMPT, greedy(1))
    assert len(history) == count and twin == history and history[-1].num_generated_tokens == 156
    in_use = [each.pools["full_attention"].in_use for each in history]
    assert in_use[0] == in_use[-1] == 0 and 20 < max(in_use) <= 24 and history[-1].num_preemptions

    drawn = panels(viz.plot_pool_use(history))
    below, above = (area.get_paths()[0].vertices[:, 1] for area in drawn["Blocks of full_attention"].collections)
    assert set(below) == set(in_use) and above.max() == 24
    running, waiting, preemptions = drawn["Requests"].lines
    assert running.get_ydata().tolist() == [each.num_running for each in history]
    assert waiting.get_ydata().tolist() == [each.num_waiting for each in history] and waiting.get_ydata().any()
    assert 0 < len(preemptions.get_xdata()) <= history[-1].num_preemptions

    with llm.record() as short:  # it ends within one step, and its blocks still show
        llm.generate([9], greedy(2))
    assert max(each.pools["recurrent"].in_use for each in short) == 1


def test_bad_input(hybrid, engine, tokenizer):
    stats, cache = engine().stats(), ji.init_cache(hybrid, num_seqs=1, max_model_len=8)
    results = engine().generate([5], greedy(1))
    for message, call in {
        "a Cache, a Generation or an LLM, not a Model": lambda: viz.plot_pages(hybrid),
        "not under jit": lambda: jax.eval_shape(viz.plot_pages, cache),
        "has no experts": lambda: viz.plot_experts(np.zeros((0, 0), int), hybrid),
        "not a NoneType": lambda: viz.plot_experts(None, hybrid),
        "An LLM's results have no load": lambda: viz.plot_experts(results, hybrid),
        "GenerateOutput, a StepOutput": lambda: viz.plot_experts(results[0], hybrid),
        "Pass the LLM itself": lambda: viz.plot_acceptance(results),
        "more than the 2 experts": lambda: viz.plot_experts([1, 2], top_k=3),
        "or else top_k": lambda: viz.plot_experts([1, 2]),
        "must be counts": lambda: viz.plot_experts([0.5], top_k=1),
        "ep can be 1, 2": lambda: viz.plot_experts([1, 2], top_k=1, ep=3),
        "layer=1 must be from 0 to 0": lambda: viz.plot_experts([1, 2], top_k=1, layer=1),
        "Nothing was drafted": lambda: viz.plot_acceptance(ji.LLM(hybrid)),
        "takes one Completion": lambda: viz.show_drafts(results, tokenizer),
        "row=1": lambda: viz.show_drafts(results[0], tokenizer, row=1),
        "at least two Stats": lambda: viz.plot_pool_use([stats]),
        "those of one LLM": lambda: viz.plot_pool_use([stats, ji.LLM(hybrid).stats()]),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_only_viz_needs_matplotlib():
    code = "import sys; sys.modules['matplotlib'] = None; import jaxinfer as ji; help(ji); help(ji.training); ji.viz"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "start_generation(" in run.stdout and "train_head" in run.stdout
    assert "jaxinfer.viz needs matplotlib" in run.stderr.splitlines()[-1]
