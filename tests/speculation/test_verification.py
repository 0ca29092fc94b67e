"""Whatever is drafted, the output and the cache are those of plain decoding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxinfer as ji
from jaxinfer import SamplingParams
from tests.speculation.contents import assert_same_contents, contents
from tests.speculation.scripted import NO_DRAFTS, expected_counts, scripted
from tests.test_sampling import assert_frequencies, intended
from tests.tiny import CONFIGS, Reference, random_tokens

KEY, NEW = jax.random.key(0), 30
TOKENS, LENGTHS = random_tokens(3, 16), np.array([16, 1, 7])
GREEDY = SamplingParams(temperature=0)
SCRIPTS = {"always": [8], "never": [0], "sometimes": [3, NO_DRAFTS, 0, 1, 8, 2, 5, 4]}


def run(model, count=0, drafter="auto", sampling=GREEDY, call=ji.generate):
    options = {"max_new_tokens": NEW, "page_size": 4, "sampling": sampling}
    return call(model, TOKENS, LENGTHS, KEY, num_speculative_tokens=count, drafter=drafter, **options)


@pytest.fixture(scope="module")
def plain(drafting, with_mtp):
    output = run(drafting)
    assert output.tokens[0].tolist() == Reference(with_mtp()).greedy(TOKENS[0], NEW)
    assert not output.num_drafted.any() and output.accepted_by_position.shape == (3, 0)
    return output


def assert_same_output(got, expected):
    for name in ("tokens", "lengths", "sequences", "completion_mask", "stopped", "status", "top_tokens"):
        assert getattr(got, name).tolist() == getattr(expected, name).tolist(), name
    np.testing.assert_allclose(got.logprobs, expected.logprobs, atol=1e-4)
    np.testing.assert_allclose(got.top_logprobs, expected.top_logprobs, atol=1e-4)


@pytest.mark.slow_except("3-ep2-dcp2")
@pytest.mark.parametrize("mesh", [{}, {"ep": 2, "dcp": 2}], ids=["alone", "ep2-dcp2"])
@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_scripted_drafts_give_the_plain_tokens_and_their_own_counts(with_mtp, plain, count, mesh):
    model = ji.load(with_mtp(), dtype="float32", mesh=ji.make_mesh(**mesh) if mesh else None)
    for right in SCRIPTS.values():
        output = run(model, count, scripted(plain.sequences, right))
        assert_same_output(output, plain)
        drafted, accepted = expected_counts(right, count, NEW)
        assert output.drafted_by_position.tolist() == [drafted] * 3
        assert output.accepted_by_position.tolist() == [accepted] * 3
        assert (output.num_drafted.tolist(), output.num_accepted.tolist()) == ([sum(drafted)] * 3, [sum(accepted)] * 3)


@pytest.mark.slow
def test_the_cache_is_that_of_single_tokens_after_every_accepted_count(drafting, plain):
    sequences = np.asarray(plain.sequences)
    cache = ji.init_cache(drafting, num_seqs=3, max_model_len=46, page_size=4)
    by_length = [cache := ji.decode_step(drafting, cache, column)[0] for column in sequences.T]

    right = [3, NO_DRAFTS, 0, 1, 2, 3, 3, 0]
    generation = run(drafting, 3, scripted(sequences, right), call=ji.start_generation)
    generation = ji.generation_step(drafting, generation)
    for hits in right:
        before, generation = generation, ji.generation_step(drafting, generation)
        assert (generation.cache.lengths - before.cache.lengths).tolist() == [max(hits, 0) + 1] * 3
        ji.check_cache(generation.cache)
        for row, length in enumerate(generation.cache.lengths.tolist()):
            assert_same_contents(contents(generation.cache, row), contents(by_length[length - 1], row))


@pytest.mark.slow
def test_a_row_that_has_ended_commits_nothing_more(drafting, plain):
    limits = [SamplingParams(temperature=0, max_tokens=limit) for limit in (1, 4, 30)]
    generation = run(drafting, 3, scripted(plain.sequences, [8]), limits, call=ji.start_generation)
    steps = [generation := ji.generation_step(drafting, generation) for _ in range(4)]
    assert generation.output.lengths.tolist() == [1, 4, 13] and generation.running.tolist() == [False, False, True]
    for row in (0, 1):
        jax.tree.map(np.testing.assert_array_equal, contents(steps[-1].cache, row), contents(steps[row].cache, row))


@pytest.mark.slow
def test_a_stop_token_ends_an_accepted_run_and_a_rejected_one_does_nothing(drafting, plain):
    first = plain.tokens[0].tolist()
    place = next(place for place in (2, 6, 10, 14) if first[place] not in first[:place])  # the second draft of a step
    sampling = [SamplingParams(temperature=0, stop_token_ids=[first[place]]), GREEDY, GREEDY]
    output = run(drafting, 3, scripted(plain.sequences, [8]), sampling)
    assert_same_output(output, run(drafting, sampling=sampling))
    assert output.lengths[0] == place + 1 and output.stopped[0]
    assert output.num_accepted[0] == output.num_drafted[0] == place // 4 * 3 + 2

    wrong = [(token + 1) % 211 for token in first if (token + 1) % 211 not in first][:16]
    sampling[0] = SamplingParams(temperature=0, stop_token_ids=wrong)
    assert_same_output(run(drafting, 3, scripted(plain.sequences, [0]), sampling), plain)


@pytest.mark.slow
def test_sampled_tokens_are_the_plain_ones_under_every_setting(drafting):
    sampling = [
        SamplingParams(temperature=0.7, top_k=5, repetition_penalty=1.5, logprobs=2),
        SamplingParams(top_p=0.6, frequency_penalty=-1.0, seed=3),  # repeats itself, inside a run of drafts too
        SamplingParams(temperature=0, presence_penalty=2.0),
    ]
    expected = run(drafting, sampling=sampling)
    for right in SCRIPTS.values():
        output = run(drafting, 6, scripted(expected.sequences, right), sampling)
        assert_same_output(output, expected)
        assert output.accepted_by_position.tolist() == [expected_counts(right, 6, NEW)[1]] * 3


class Repeat(ji.Drafter):
    token: jax.Array

    def propose(self, context, state):
        return jnp.full((len(context.lengths), context.num_speculative_tokens), self.token), state


@pytest.mark.slow
def test_sampled_runs_have_the_models_distribution(hybrid, hybrid_reference):
    """The reference enumerates every run of three tokens, and the drafts favour one of them."""
    params = SamplingParams(temperature=0.8, top_k=4, top_p=0.9, frequency_penalty=-1.5, n=3000)
    runs = {(5,): 1.0}
    for _ in range(3):
        logits = hybrid_reference.logits(list(runs))[:, -1]
        runs = {
            (*run, token): chance * share
            for (run, chance), row in zip(runs.items(), logits, strict=True)
            for token, share in enumerate(intended(row, params, run))
            if share
        }
    favourite = Repeat(np.int32(max(runs, key=runs.get)[2]))
    options = {"max_new_tokens": 4, "page_size": 4, "sampling": params}
    output = ji.generate(hybrid, [[5]], [1], KEY, num_speculative_tokens=2, drafter=favourite, **options)

    assert 300 < output.num_accepted.sum() < 0.7 * output.num_drafted.sum()
    index = {run[1:]: number for number, run in enumerate(runs)}
    assert_frequencies([index[tuple(row[:3])] for row in output.tokens.tolist()], np.array(list(runs.values())))
    reference = scipy.special.log_softmax(hybrid_reference.logits(output.sequences[:9, :-1]), axis=-1)
    chosen = np.take_along_axis(reference, np.asarray(output.tokens)[:9, :, None], axis=2)[..., 0]
    np.testing.assert_allclose(output.logprobs[:9], chosen, atol=1e-4)


@pytest.mark.slow
def test_a_draft_that_is_not_finite_or_not_a_token_changes_nothing(drafting, plain):
    unused = next(token for token in range(1, 211) if token not in np.asarray(plain.sequences))
    poisoned = drafting.replace(embedding=drafting.embedding.at[unused].set(jnp.nan))
    assert_same_output(run(poisoned, 2, Repeat(np.int32(unused))), plain)
    output = run(drafting, 2, Repeat(np.int32(211)))
    assert_same_output(output, plain)
    assert not output.num_drafted.any()

    poisoned = drafting.replace(embedding=drafting.embedding.at[plain.tokens[0, 6]].set(jnp.nan))
    output = run(poisoned, 3, scripted(plain.sequences, [8]))
    assert_same_output(output, run(poisoned))
    assert output.status[0] == ji.Status.NON_FINITE_LOGITS


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 8])
def test_verification_keeps_no_state_for_each_draft(count):
    shapes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "mtp_num_hidden_layers": 1}
    layers = {"num_hidden_layers": 7, "layer_types": ["linear_attention"] * 6 + ["full_attention"]}
    model = ji.random_model(CONFIGS["qwen3_5"] | shapes | layers)
    generation = jax.eval_shape(functools.partial(run, count=count, call=ji.start_generation), model)
    states = sum(x.size * 4 for x in jax.tree.leaves(generation.cache.groups["recurrent"].pools))
    assert states < 1.05 * 3 * 6 * (6 * 128 * 128 * 4)  # rows x layers x one state
    memory = jax.jit(ji.generation_step, donate_argnums=1).lower(model, generation).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1.5 * states
