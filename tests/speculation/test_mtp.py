"""The head against transformers. A broken head would still give the right text, so these test the drafts."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxinfer as ji
from jaxinfer import training
from jaxinfer.speculation.mtp import MTPDrafter
from tests.speculation.contents import assert_same_contents, contents
from tests.tiny import Reference, assert_close, random_tokens

KEY = jax.random.key(0)
TOKENS = random_tokens(8, 32)


@pytest.fixture(scope="module")
def reference(with_mtp):
    return Reference(with_mtp())


@pytest.mark.slow_except("qwen3_5-False")
@pytest.mark.parametrize(
    ("name", "fused"), [("qwen3_5", False), ("qwen3_5_moe", False), ("qwen3_5_moe", True), ("qwen3_next", False)]
)
def test_every_draft_step_matches_transformers(with_mtp, name, fused):
    folder, tokens = with_mtp(name, fuse_experts=fused), TOKENS[0, :12]
    logits = np.asarray(training.head_logits(ji.load(folder, dtype="float32"), [tokens], draft_steps=3))[:, 0]
    reference = Reference(folder)
    for start in range(9):
        assert_close(logits[:, start], reference.draft_logits(tokens[: start + 2], [*tokens[start + 2 : start + 4], 0]))
    assert not logits[0, 11].any() and not logits[2, 9:].any()


SEEN = {}


class Steered(MTPDrafter):
    """The real head, whose logits are recorded. It drafts from `sequences`, so that its drafts can be right."""

    sequences: jax.Array

    def _draft(self, context, state, cache):
        steered = self.sequences

        class Recording(type(context)):
            def choose(self, logits, drafts, index):
                jax.debug.callback(lambda index, logits: SEEN.update({int(index): np.asarray(logits)}), index, logits)
                return steered.at[np.arange(len(logits)), self.lengths + index].get(mode="clip")

        recording = Recording(*(getattr(context, field.name) for field in dataclasses.fields(context)))
        return super()._draft(recording, state, cache)


@pytest.fixture(scope="module")
def guide(drafting):
    """What prompts of 1 to 8 tokens lead to, with a wrong token now and then."""
    sequences = np.array(ji.generate(drafting, TOKENS, np.arange(1, 9), KEY, max_new_tokens=48).sequences)
    return np.where(np.random.default_rng(0).random(sequences.shape) < 0.3, 7, sequences)


def start(model, drafter, tokens=TOKENS, lengths=range(1, 9), **options):
    options = {"max_new_tokens": 48, "page_size": 4, "num_speculative_tokens": 3} | options
    return ji.start_generation(model, tokens, list(lengths), KEY, drafter=drafter, **options)


def checked_step(model, generation, reference):
    """One with three steered drafts, whose logits must be the reference's."""
    generation = ji.generation_step(model, generation)
    sequences, lengths, drafts = jax.device_get(
        (generation.output.sequences, generation.cache.lengths, generation.drafts)
    )
    jax.effects_barrier()
    for row, length in enumerate(lengths + 1):
        logits = np.stack([SEEN[index][row] for index in range(3)])
        assert_close(logits, reference.draft_logits(sequences[row, :length], drafts[row]))
    return generation


@pytest.mark.slow_except("alone")
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ({}, {}),
        ({}, {"max_num_batched_tokens": 3}),
        ({"dcp": 2, "ep": 2}, {"dcp_interleave": 2}),
        ({"dcp": 4, "tp": 2}, {}),
    ],
    ids=["alone", "small-chunks", "dcp2-ep2", "dcp4-tp2"],
)
def test_cached_drafts_equal_an_uncached_computation_at_every_length(with_mtp, reference, guide, mesh, options):
    model = ji.load(with_mtp(), dtype="float32", mesh=ji.make_mesh(**mesh) if mesh else None)
    generation = start(model, Steered(guide), **options)
    for _ in range(3):
        generation = checked_step(model, generation, reference)
    output = generation.output
    assert 0 < output.num_accepted.sum() < output.num_drafted.sum()
    expected = jax.nn.log_softmax(reference.logits(np.array(output.sequences)[:, :-1]))
    for row, count in enumerate(output.lengths.tolist()):
        np.testing.assert_allclose(
            output.logprobs[row, :count], expected[row, row : row + count].max(axis=1), atol=1e-4
        )


@pytest.mark.slow
def test_after_ten_steps_the_heads_pages_are_those_of_a_fresh_prefill(drafting, guide):
    generation = start(drafting, Steered(guide))
    for _ in range(10):
        generation = ji.generation_step(drafting, generation)
    assert list(generation.cache.groups) == ["draft_attention", "full_attention", "recurrent"]
    fresh = start(drafting, "mtp", generation.output.sequences, generation.cache.lengths + 1)
    for row in range(8):
        assert_same_contents(contents(generation.cache, row), contents(fresh.cache, row))


@pytest.mark.slow
def test_the_head_drafts_its_likeliest_tokens_and_is_the_default(drafting, reference):
    generation = ji.generation_step(drafting, start(drafting, "auto"))
    drafts = generation.drafts[7].tolist()
    assert reference.draft_logits(generation.output.sequences[7, :9], drafts).argmax(axis=1).tolist() == drafts


@pytest.mark.slow
@pytest.mark.parametrize(("count", "page_size", "dcp"), [(1, 2, 1), (8, 1, 2), (4, 3, 4), (6, 4, 1)])
def test_every_write_lands_in_an_owned_page_and_every_planned_block_is_written(
    with_mtp, drafting, count, page_size, dcp
):
    """Pages start as zeros. With every draft right, the step must fill just the positions that it planned for."""
    model = ji.load(with_mtp(), dtype="float32", mesh=ji.make_mesh(dcp=dcp) if dcp > 1 else None)

    @settings(derandomize=True, deadline=None, max_examples=6)
    @given(st.lists(st.tuples(st.integers(1, 32), st.integers(1, 30)), min_size=8, max_size=8))
    def check(rows):
        lengths, limits = np.array(rows).T
        sampling = [ji.SamplingParams(temperature=0, max_tokens=limit) for limit in limits]
        truth = ji.generate(drafting, TOKENS, lengths, KEY, max_new_tokens=48).sequences
        options = {"num_speculative_tokens": count, "page_size": page_size, "sampling": sampling}
        generation = start(model, Steered(np.asarray(truth)), lengths=lengths, **options)
        for _ in range(3):
            before = generation
            generation = ji.generation_step(model, generation)
            ji.check_cache(generation.cache)
            cached = np.asarray(generation.cache.lengths)
            ahead = np.minimum(cached + count - 1, lengths + limits - 1)
            for name, reach in {"full_attention": cached, "draft_attention": ahead}.items():
                group = generation.cache.groups[name]
                table, (pool,) = np.asarray(group.blocks.table), group.pools.values()
                filled = np.asarray(pool["pages"]).any(axis=(1, 2, 4)).sum(axis=1)  # tokens in each block
                assert filled.sum() == reach.sum()
                assert np.where(table >= 0, filled[table], 0).sum(axis=1).tolist() == reach.tolist()
                assert (table >= 0).sum(axis=1).tolist() == (-(-reach // (page_size * dcp))).tolist()
            assert (cached > before.cache.lengths).tolist() == before.running.tolist()

    check()


def test_a_head_that_does_not_fit_is_left_out_with_a_warning(with_mtp, drafting, tmp_path):
    assert drafting.has_mtp_head and drafting.num_parameters == ji.load(with_mtp(), mtp=False).num_parameters
    assert not ji.load(with_mtp(), mtp=False).has_mtp_head
    file = shutil.copytree(with_mtp(), tmp_path / "copy") / "model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    del tensors["mtp.norm.weight"]
    safetensors.numpy.save_file(tensors, file)
    with pytest.warns(UserWarning, match=r"head is left out.*mtp\.norm\.weight"):
        assert not ji.load(file.parent).has_mtp_head
