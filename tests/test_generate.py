"""`ji.generate`. Most tests share one shape, and so one compilation."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxinfer as ji
from jaxinfer import SamplingParams
from jaxinfer.decoding import program
from tests.tiny import random_tokens

TOKENS, LENGTHS, NEW = random_tokens(3, 12), np.array([12, 1, 7]), 20
KEY = jax.random.key(0)


def run(model, sampling, tokens=TOKENS, lengths=LENGTHS, key=KEY):
    return ji.generate(model, tokens, lengths, key, max_new_tokens=NEW, sampling=sampling)


@pytest.fixture(scope="module")
def greedy(hybrid):
    return np.asarray(run(hybrid, SamplingParams(temperature=0)).tokens)


def test_sequences_mask_and_raw_logprobs(hybrid, hybrid_reference):
    params = [SamplingParams(temperature=2, top_k=9, presence_penalty=1, max_tokens=n, logprobs=3) for n in (20, 4, 9)]
    output = jax.device_get(run(hybrid, params))
    assert output.lengths.tolist() == [20, 4, 9] and not output.status.any() and not output.stopped.any()
    expected = scipy.special.log_softmax(hybrid_reference.logits(output.sequences), axis=-1)
    for row, (prompt, new) in enumerate(zip(LENGTHS, output.lengths, strict=True)):
        tokens, rest = output.tokens[row, :new], 12 + NEW - prompt - new
        assert output.sequences[row].tolist() == [*TOKENS[row, :prompt], *tokens, *[0] * rest]
        assert output.completion_mask[row].tolist() == [False] * prompt + [True] * new + [False] * rest
        scores = expected[row, prompt - 1 : prompt - 1 + new]
        np.testing.assert_allclose(output.logprobs[row, :new], scores[np.arange(new), tokens], atol=1e-4)
        np.testing.assert_array_equal(output.top_tokens[row, :new], np.argsort(-scores)[:, :3])
        np.testing.assert_allclose(output.top_logprobs[row, :new], -np.sort(-scores)[:, :3], atol=1e-4)
        assert not output.tokens[row, new:].any() and not output.logprobs[row, new:].any()


@pytest.mark.slow
def test_stop_tokens(hybrid, greedy):
    eos, extra = int(greedy[0, 5]), int(greedy[2, 3])
    model = hybrid.replace(config=dataclasses.replace(hybrid.config, stop_token_ids=(eos,)))
    params = [
        SamplingParams(temperature=0),
        SamplingParams(temperature=0, ignore_eos=True),
        SamplingParams(temperature=0, ignore_eos=True, stop_token_ids=[extra]),
    ]
    output = run(model, params, TOKENS[[0, 0, 2]], LENGTHS[[0, 0, 2]])
    assert output.lengths.tolist() == [list(greedy[0]).index(eos) + 1, NEW, list(greedy[2]).index(extra) + 1]
    assert output.stopped.tolist() == [True, False, True]
    assert output.tokens[0, output.lengths[0] - 1] == eos


@pytest.mark.slow
def test_the_loop_ends_when_every_row_has(hybrid, monkeypatch):
    from jaxinfer.sampling import row_state as rows

    steps, sample = [], rows.sample

    def counting(logits, *arguments):
        jax.debug.callback(lambda _: steps.append(1), logits[0, 0, 0])
        return sample(logits, *arguments)

    monkeypatch.setattr(rows, "sample", counting)
    ji.generate(hybrid, [[1]], [1], KEY, max_new_tokens=99, sampling=SamplingParams(max_tokens=3)).tokens.tolist()
    jax.effects_barrier()
    assert len(steps) == 3


def test_repetition_penalty_matches_transformers(hybrid, hybrid_reference):
    output = run(hybrid, SamplingParams(temperature=0, repetition_penalty=1.8))
    assert output.tokens[0].tolist() == hybrid_reference.greedy(TOKENS[0], NEW, repetition_penalty=1.8)


def test_a_seeded_row_depends_on_nothing_but_its_seed(hybrid):
    seeded = SamplingParams(seed=2**40 + 7, top_p=0.9)
    first = run(hybrid, [seeded, SamplingParams(), SamplingParams(temperature=0)])
    others = [SamplingParams(top_k=2, frequency_penalty=1), dataclasses.replace(seeded, seed=7), seeded]
    second = run(hybrid, others, TOKENS[[1, 0, 0]], LENGTHS[[1, 0, 0]], jax.random.key(1))
    assert first.tokens[0].tolist() == second.tokens[2].tolist() != second.tokens[1].tolist()


def test_unseeded_rows_differ_and_follow_the_key(hybrid):
    def draw(key):
        return [tuple(row) for row in run(hybrid, SamplingParams(), TOKENS[[0, 0, 0]], [12] * 3, key).tokens.tolist()]

    assert len({*draw(KEY), *draw(jax.random.key(1))}) == 6
    assert draw(KEY) == draw(jax.random.PRNGKey(0))


@pytest.mark.slow
def test_samples_are_prompt_major(hybrid, greedy):
    output = run(hybrid, [SamplingParams(temperature=t, n=2, seed=1) for t in (0, 1, 0)])
    assert output.tokens[jnp.array([0, 1, 4, 5])].tolist() == greedy[[0, 0, 2, 2]].tolist()
    assert output.tokens[2].tolist() != output.tokens[3].tolist()


def test_new_lengths_and_settings_do_not_recompile(hybrid, greedy, no_compilation):
    settings = SamplingParams(
        top_k=3, top_p=0.5, min_p=0.1, max_tokens=4, seed=1, stop_token_ids=[1, 2], ignore_eos=True
    )
    with no_compilation():
        output = run(hybrid, settings, lengths=[3, 0, 12])
        narrower = run(hybrid, SamplingParams(temperature=0), TOKENS[:, :7], [7, 1, 7])
    assert output.lengths[1] == 0 and not output.status.any()
    assert narrower.tokens[2].tolist() == list(greedy[2]) and narrower.sequences.shape == (3, 7 + NEW)


def test_a_row_that_has_ended_does_not_stop_again(hybrid):
    params = [SamplingParams(temperature=0, max_tokens=count, stop_token_ids=[0]) for count in (1, 3, 2)]
    assert run(hybrid, params).stopped.tolist() == [False] * 3  # though idle rows pick token 0


def test_a_seed_can_be_replaced_in_packed_settings(hybrid):
    expected = run(hybrid, [SamplingParams(seed=seed) for seed in (7, 8, 9)]).tokens
    assert run(hybrid, ji.pack_sampling(SamplingParams()).replace(seed=[7, 8, 9])).tokens.tolist() == expected.tolist()


def test_inside_jit_scan_and_grad_with_no_host_callback(hybrid, greedy):
    packed = ji.pack_sampling(SamplingParams())

    def loss(model, temperatures):
        def body(_, temperature):
            output = run(model, packed.replace(temperature=temperature))
            return None, (output.tokens, output.logprobs.sum())

        tokens, logprobs = jax.lax.scan(body, None, temperatures)[1]
        return logprobs.sum(), tokens

    program = jax.jit(jax.grad(loss, has_aux=True)).lower(hybrid, jnp.array([0.0, 3.0]))
    assert "callback" not in program.as_text()
    gradients, tokens = program.compile()(hybrid, jnp.array([0.0, 3.0]))
    assert tokens[0].tolist() == greedy.tolist() != tokens[1].tolist()
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradients))


@pytest.mark.slow
def test_a_bad_traced_value_ends_only_its_row(hybrid, greedy):
    tokens, lengths = TOKENS[[0] * 5].copy(), np.array([12, 12, 13, 12, -1])
    tokens[1, 11] = 211
    sampling = ji.pack_sampling(SamplingParams(temperature=0)).replace(top_p=np.array([1, 1, 1, np.nan, 1]))
    output = jax.jit(run)(hybrid, sampling, tokens, lengths)
    names = ["OK", "INVALID_TOKEN", "INVALID_LENGTH", "INVALID_SAMPLING", "INVALID_LENGTH"]
    assert [ji.Status(code).name for code in output.status.tolist()] == names
    assert output.lengths.tolist() == [NEW, 0, 0, 0, 0] and output.tokens[0].tolist() == list(greedy[0])


def test_non_finite_logits_end_only_their_row(hybrid, greedy):
    poison = next(token for token in TOKENS[2, :7] if token not in {*TOKENS[0], TOKENS[1, 0], *greedy[:2].ravel()})
    model = hybrid.replace(embedding=hybrid.embedding.at[jnp.array([0, poison])].set(jnp.nan))
    output = run(model, SamplingParams(temperature=0))
    assert output.status.tolist() == [0, 0, ji.Status.NON_FINITE_LOGITS]
    assert output.tokens.tolist() == [*greedy[:2].tolist(), [0] * NEW]


@pytest.mark.slow
def test_rows_end_at_the_models_maximum_length(hybrid, greedy):
    model = hybrid.replace(config=dataclasses.replace(hybrid.config, max_model_len=12))
    output = jax.jit(lambda lengths: run(model, SamplingParams(temperature=0), lengths=lengths))(LENGTHS)
    assert output.status.tolist() == [ji.Status.TOO_LONG, 0, 0] and output.lengths.tolist() == [0, 11, 5]
    assert output.tokens[1, :11].tolist() == list(greedy[1, :11])


def test_output_sizes(hybrid):
    def shape(tokens, lengths, **options):
        return jax.eval_shape(lambda: ji.generate(hybrid, tokens, lengths, KEY, **options)).tokens.shape

    assert shape(TOKENS, LENGTHS) == (3, 32)
    assert shape(TOKENS, LENGTHS, sampling=SamplingParams(max_tokens=50)) == (3, 50)
    assert shape(TOKENS[:0], LENGTHS[:0]) == (0, 32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": TOKENS[:, :0]}, "empty"),
        ({"tokens": TOKENS[0]}, r"shape \[batch, length\]"),
        ({"tokens": TOKENS * 1.0}, "must be integers"),
        ({"tokens": [[1, 2], [3], [4]], "lengths": [2, 2, 1]}, r"lengths\[1\]=2 must be from 0 to 1"),
        ({"tokens": [[1, 2], [3], [4.5]]}, r"tokens\[2\] must be integers"),
        ({"tokens": TOKENS.astype(np.int64) + 2**32}, "outside the vocabulary"),
        ({"lengths": [12, 13, 1]}, r"lengths\[1\]=13"),
        ({"lengths": [1, 1]}, "2 entries for 3 rows"),
        ({"tokens": random_tokens(3, 512), "lengths": [1, 512, 1]}, "Row 1 has 512 tokens"),
        ({"key": 0}, "jax.random.key"),
        ({"sampling": SamplingParams(stop="x")}, "ji.LLM"),
        ({"sampling": SamplingParams(stop_token_ids=[211])}, "211"),
        ({"sampling": SamplingParams(logprobs=212)}, "logprobs=212"),
        ({"sampling": [SamplingParams()] * 2}, "2 SamplingParams for 3"),
        ({"sampling": [SamplingParams(n=n) for n in (1, 2, 1)]}, "n must be the same"),
        ({"sampling": ji.pack_sampling(SamplingParams()).replace(min_p=2)}, "min_p=2"),
        ({"sampling": ji.pack_sampling(SamplingParams()).replace(top_k=0.9)}, "top_k=0.9"),
        ({"sampling": ji.pack_sampling(SamplingParams()).replace(max_tokens=None)}, "max_tokens=None"),
        ({"sampling": ji.pack_sampling(SamplingParams()).replace(logprobs=-1)}, "logprobs=-1"),
        ({"sampling": ji.pack_sampling(SamplingParams()).replace(seed=4294967296)}, "seed=4294967296"),
    ],
)
def test_bad_input_is_refused_before_compiling(hybrid, no_compilation, change, message):
    with no_compilation(), pytest.raises(ValueError, match=message):
        run(hybrid, **{"sampling": SamplingParams()} | change)


def test_a_seed_that_overrules_the_key_gets_a_warning(hybrid):
    def trace(**settings):
        sampling = ji.SamplingParams(**settings)
        jax.eval_shape(lambda key: ji.generate(hybrid, [[1]], [1], key, sampling=sampling).tokens, jax.random.key(0))

    with pytest.warns(UserWarning, match="key is not used") as caught:
        trace(seed=1)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        trace()
        trace(seed=1, temperature=0)


@pytest.mark.parametrize("drafts", [0, 2])
def test_steps_that_share_a_check_give_the_same_output(hybrid, drafts, monkeypatch):
    """As on a GPU. The rows stop at different steps, and none at the end of a round."""
    sampling = [ji.SamplingParams(seed=0, max_tokens=count) for count in (2, 7)]
    options = {"sampling": sampling, "num_speculative_tokens": drafts, "drafter": "ngram" if drafts else "auto"}

    def generate(steps_per_check):
        monkeypatch.setattr(program, "_steps_per_check", lambda: steps_per_check)
        program.run_to_end.clear_cache()
        with pytest.warns(UserWarning, match="seed"):
            return ji.generate(hybrid, random_tokens(2, 9), [9, 4], jax.random.key(0), **options)

    shared, alone = generate(3), generate(1)
    assert alone.lengths.tolist() == [2, 7]
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), shared, alone)
