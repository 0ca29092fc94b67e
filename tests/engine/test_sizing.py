"""The sizes that an engine chooses for its pools."""

import dataclasses

import jax
import pytest

import jaxinfer as ji
from jaxinfer.decoding.cache_setup import step_options
from jaxinfer.engine import sizing
from jaxinfer.models.families import read_config
from jaxinfer.models.presets import PRESETS
from tests.tiny import CONFIGS


def test_default_sizes_leave_room_for_a_second_engine(hybrid, monkeypatch):
    weights, free = sum(leaf.nbytes for leaf in jax.tree.leaves(hybrid)), 900_000
    monkeypatch.setattr(sizing, "free_memory", lambda devices: free)
    shared, own = (
        sizing.engine_layout(hybrid, step_options(hybrid), None, sizing.SizeRequest(), owns_weights=owns)
        for owns in (False, True)
    )
    assert 0.2 * free < shared.device_bytes <= sizing.MEMORY_SHARE * free and shared.num_seqs < 16
    assert own.device_bytes < shared.device_bytes and 2 * own.device_bytes + weights <= free
    assert own.max_model_len == own.num_pages * 64 < 512


def test_with_no_prefix_cache_there_are_no_pages_for_one(attention_only):
    def num_pages(caching):
        llm = ji.LLM(attention_only, max_num_seqs=1, max_model_len=128, enable_prefix_caching=caching)
        return llm._config.layout.num_pages

    assert (num_pages(True), num_pages(False)) == (10, 2)


@pytest.mark.parametrize("num_snapshots", [0, 2], ids=["no prefix cache", "prefix cache"])
def test_rounding_the_pool_never_costs_what_memory_allows(hybrid, monkeypatch, num_snapshots):
    def layout(**sizes):
        request = sizing.SizeRequest(num_snapshots=num_snapshots, **sizes)
        return sizing.engine_layout(hybrid, step_options(hybrid, page_size=12), None, request)

    monkeypatch.setattr(sizing, "free_memory", lambda devices: 2**40)
    for num_seqs in range(1, 70):
        assert layout(max_num_seqs=num_seqs, max_model_len=60).num_pages >= 5 * num_seqs
    assert layout(max_num_seqs=1).max_model_len == 512  # 43 pages, which would be rounded to 40

    just_enough = dataclasses.replace(layout(max_num_seqs=2), num_pages=44).device_bytes
    monkeypatch.setattr(sizing, "free_memory", lambda devices: int(just_enough / sizing.MEMORY_SHARE))
    assert (layout(max_num_seqs=2).max_model_len, layout(max_num_seqs=2).num_pages) == (512, 43)


@pytest.mark.parametrize(
    ("free", "options", "rows"),
    [
        (46e9, {}, 128),
        (46e9, {"owns_weights": True}, 112),
        (46e9, {"fraction": sizing.SERVER_FRACTION, "owns_weights": True}, 256),
        (46e9, {"max_rows": sizing.most_rows(3, None)}, 64),
        (46e9, {"max_rows": sizing.most_rows(0, 100)}, 96),
        (6e9, {}, 16),
    ],
)
def test_an_accelerator_gets_the_rows_that_its_pools_can_serve(monkeypatch, free, options, rows):
    """Qwen3.5-9B, as on an 80 GB and on a 32 GB card."""
    model = jax.eval_shape(lambda: ji.random_model("Qwen3.5-9B", dtype="bfloat16"))
    monkeypatch.setattr(sizing, "free_memory", lambda devices: int(free))
    monkeypatch.setattr(sizing, "check_cache_fits", lambda *_: None)
    arguments = model, dataclasses.replace(step_options(model), platform="gpu"), None, sizing.SizeRequest()
    layout = sizing.engine_layout(*arguments, **{"max_rows": 256} | options)
    assert layout.num_seqs == rows and layout.num_snapshots >= 2
    assert layout.device_bytes <= options.get("fraction", sizing.MEMORY_SHARE) * free
    if "fraction" not in options:  # the added rows cost no memory and no length
        few = sizing.engine_layout(*arguments, **options | {"max_rows": 64})
        assert (layout.device_bytes, layout.max_model_len) == (few.device_bytes, few.max_model_len)


@pytest.mark.parametrize(
    ("free", "asked"),
    [(46e9, {"num_pages": 16384}), (12e9, {"max_model_len": 262144}), (6e9, {"max_model_len": 131072})],
)
def test_more_rows_never_crowd_out_the_pages_that_were_asked_for(monkeypatch, free, asked):
    model = jax.eval_shape(lambda: ji.random_model("Qwen3.5-9B", dtype="bfloat16"))
    monkeypatch.setattr(sizing, "free_memory", lambda devices: int(free))
    monkeypatch.setattr(sizing, "check_cache_fits", lambda *_: None)
    arguments = model, dataclasses.replace(step_options(model), platform="gpu"), None, sizing.SizeRequest(**asked)
    assert sizing.engine_layout(*arguments, fraction=sizing.SERVER_FRACTION, max_rows=256).device_bytes <= free


@pytest.mark.parametrize("fraction", [0, 1, -0.5, float("nan"), True, "0.5"])
def test_a_fraction_must_lie_between_0_and_1(attention_only, fraction):
    with pytest.raises(ValueError, match="cache_memory_fraction"):
        ji.LLM(attention_only, cache_memory_fraction=fraction)


def test_a_long_sequence_does_not_need_a_long_window_pool(monkeypatch):
    """With the same number of pages in both groups, this would take 52 GB."""
    config = read_config(PRESETS["gemma-3-12b"])
    model = dataclasses.replace(ji.random_model(CONFIGS["gemma3"], dtype="bfloat16"), config=config)
    monkeypatch.setattr(sizing, "free_memory", lambda devices: 38 * 10**9)
    options = dataclasses.replace(step_options(model), platform="gpu")
    layout = sizing.engine_layout(model, options, None, sizing.SizeRequest(max_model_len=131072))
    assert layout.num_pages == 2048 and 0.3 < layout.device_bytes / 38e9 <= sizing.MEMORY_SHARE
    assert sizing.engine_layout(model, options, None, sizing.SizeRequest()).window_pages is None


@pytest.mark.parametrize(("free_gb", "windows"), [(38, 8), (12, 1)])
def test_a_short_window_pool_serves_several_sequences_if_memory_allows(monkeypatch, free_gb, windows):
    """Beside the weights of a second engine, the default share would not even hold full attention's pages."""
    model = ji.random_model(CONFIGS["gemma3"], dtype="bfloat16")
    model = dataclasses.replace(model, config=read_config(PRESETS["gemma-3-12b"]))
    monkeypatch.setattr(sizing, "free_memory", lambda devices: free_gb * 10**9)
    options = dataclasses.replace(step_options(model), platform="gpu")
    layout = sizing.engine_layout(model, options, None, sizing.SizeRequest(max_model_len=131072), owns_weights=True)
    assert layout.window_pages == sizing.MIN_LEAD // 64 + windows * (1024 // 64 + 1)
