"""The options of `token_logprobs` and `forward`, and the arrays that a loss is made from."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy

import jaxinfer as ji
from kernels_pallas.gated_delta import DeltaInputs, delta_rule_sequences, plain
from tests import tiny

TOKENS = tiny.random_tokens(2, 12)
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def llama(checkpoint):
    return ji.load(checkpoint("llama"), dtype="float32")


def temporaries(function, *arguments):
    return jax.jit(jax.grad(function)).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def test_temperature_and_entropy(checkpoint, llama, no_compilation):
    logits = tiny.Reference(checkpoint("llama")).logits(TOKENS)[:, :-1] / np.array([0.5, 2])[:, None, None]
    distributions = scipy.special.log_softmax(logits, axis=2)
    logprobs, entropy = ji.token_logprobs(llama, TOKENS, temperature=[0.5, 2], return_entropy=True)
    chosen = np.take_along_axis(distributions, TOKENS[:, 1:, None], axis=2)[..., 0]
    np.testing.assert_allclose(logprobs, np.pad(chosen, ((0, 0), (1, 0))), atol=1e-4)
    expected = scipy.stats.entropy(np.exp(distributions), axis=2)
    np.testing.assert_allclose(entropy, np.pad(expected, ((0, 0), (1, 0))), atol=1e-4)
    with no_compilation():
        for_all, _ = ji.token_logprobs(llama, TOKENS, temperature=2, return_entropy=True)
    np.testing.assert_array_equal(for_all[1], logprobs[1])


def test_the_entropys_gradient_never_holds_all_logits():
    model = ji.random_model(tiny.CONFIGS["llama"] | {"vocab_size": 20000}, dtype="float32")
    tokens = tiny.random_tokens(512, 32)
    size = temporaries(lambda model: ji.token_logprobs(model, tokens, return_entropy=True)[1].sum(), model)
    assert size < tokens.size * 20000 * 4 / 4


def test_remat_keeps_little_for_each_layer():
    def kept(layers, remat):
        model = ji.random_model(tiny.CONFIGS["llama"] | {"num_hidden_layers": layers}, dtype="float32")
        pull_back = jax.eval_shape(lambda: jax.vjp(lambda m: ji.token_logprobs(m, tokens, remat=remat), model)[1])
        return sum(leaf.size for leaf in jax.tree.leaves(pull_back))

    tokens = tiny.random_tokens(64, 128)
    lean, full = ((kept(3, remat) - kept(2, remat)) / (tokens.size * 48) for remat in (True, False))
    assert lean < 1.2 and full > 10  # in hidden states


def test_the_compiler_keeps_what_remat_saves():
    def size(layers):
        model = ji.random_model(tiny.CONFIGS["llama"] | {"num_hidden_layers": layers}, dtype="float32")
        return temporaries(lambda model: ji.token_logprobs(model, tokens).sum(), model)

    tokens = tiny.random_tokens(16, 128)
    assert (size(6) - size(2)) / 4 < 4 * tokens.size * 48 * 4  # four hidden states for each layer


@pytest.mark.parametrize("corrects", [True, False])
def test_the_delta_rule_in_spans_has_the_gradient_of_its_recurrence(monkeypatch, corrects):
    def by_token(inputs):
        def step(state, token):
            (query, key, value, log_decay, beta), start = token
            state = jnp.where(start[:, None, None, None], 0, state) * jnp.exp(log_decay)[..., None, None]
            update = value if beta is None else beta[..., None] * (value - jnp.einsum("bhvk,bhk->bhv", state, key))
            state += update[..., None] * key[..., None, :]
            return state, jnp.einsum("bhvk,bhk->bhv", state, query)

        tokens = jax.tree.map(lambda x: x.swapaxes(0, 1), (inputs, starts))
        return jax.lax.scan(step, jnp.zeros((2, 3, 5, 4)), tokens)[1].swapaxes(0, 1)

    monkeypatch.setattr(plain, "SPAN_CHUNKS", 2)
    rng = np.random.default_rng(0)
    draw = lambda *shape: rng.uniform(-0.5, 0.5, (2, 300, 3, *shape)).astype(np.float32)  # noqa: E731
    inputs = DeltaInputs(draw(4), draw(4), draw(5), (draw() - 0.5) / 50, draw() + 0.5 if corrects else None)
    starts, weights = np.zeros((2, 300), bool), draw(5)
    starts[0, [1, 63, 64, 128, 130, 299]] = True
    got, expected = (
        jax.jit(jax.value_and_grad(lambda x, run=run: (run(x) * weights).sum()))(inputs)
        for run in (lambda x: delta_rule_sequences(x, starts), by_token)
    )
    jax.tree.map(lambda a, b: tiny.assert_close(np.ravel(a), np.ravel(b)), got, expected)


def test_the_delta_rules_gradient_keeps_little_more_than_its_inputs():
    inputs = DeltaInputs(*[jnp.zeros((1, 4096, 2, 64))] * 3, *[jnp.zeros((1, 4096, 2))] * 2)
    kept = jax.eval_shape(lambda inputs: jax.vjp(delta_rule_sequences, inputs)[1], inputs)
    assert sum(x.size for x in jax.tree.leaves(kept)) < 1.2 * sum(x.size for x in inputs)


@pytest.mark.slow_except("qwen3_5")
@pytest.mark.parametrize("name", ["llama", "qwen3_5", "qwen3_5_moe", "granite_hybrid"])
def test_packed_sequences_give_what_they_give_alone(checkpoint, name):
    model, reference = ji.load(checkpoint(name), dtype="float32"), tiny.Reference(checkpoint(name))
    tokens, sizes = tiny.random_tokens(2, 100), [[1, 2, 61, 30, 6], [100]]
    segment_ids = np.array([np.repeat(np.arange(len(row)) % 2 << 32, row) for row in sizes])
    alone = [np.split(row, np.cumsum(own)[:-1]) for row, own in zip(tokens, sizes, strict=True)]
    logits = np.array([np.concatenate([reference.logits([each])[0] for each in row]) for row in alone])
    tiny.assert_close(ji.forward(model, tokens, segment_ids=segment_ids), logits)
    expected = np.take_along_axis(np.roll(scipy.special.log_softmax(logits, 2), 1, 1), tokens[..., None], 2)[..., 0]
    expected[0, [0, 1, 3, 64, 94]] = expected[1, 0] = 0
    np.testing.assert_allclose(ji.token_logprobs(model, tokens, segment_ids=segment_ids), expected, atol=1e-4)


def test_lists_of_different_lengths_need_no_padding(llama):
    rows, real = [TOKENS[0].tolist(), TOKENS[1, :5]], np.arange(12) < np.array([[12], [5]])
    np.testing.assert_allclose(ji.token_logprobs(llama, rows), ji.token_logprobs(llama, TOKENS) * real, atol=1e-6)
    np.testing.assert_allclose(ji.forward(llama, rows), ji.forward(llama, TOKENS) * real[..., None], atol=1e-6)
    got, expected = (ji.generate(llama, *each, KEY, max_new_tokens=3) for each in ((rows, None), (TOKENS, [12, 5])))
    jax.tree.map(np.testing.assert_array_equal, got, expected)
    traced = jax.jit(lambda rows: ji.generate(llama, rows, None, KEY, max_new_tokens=3).tokens)
    np.testing.assert_array_equal(traced(list(map(np.array, rows))), expected.tokens)


def test_the_maximum_length_is_a_segments_and_segments_may_be_ragged():
    model = ji.random_model(tiny.CONFIGS["llama"] | {"max_position_embeddings": 8}, dtype="float32")
    rows, segment_ids = [TOKENS[0].tolist(), TOKENS[1, :5].tolist()], [[0] * 4 + [-1] * 8, [3] * 5]
    alone = np.asarray(ji.token_logprobs(model, [rows[0][:4], rows[0][4:], rows[1]]))
    expected = [np.concatenate([alone[0, :4], alone[1]]), np.pad(alone[2], (0, 4))]
    np.testing.assert_allclose(ji.token_logprobs(model, rows, segment_ids=segment_ids), expected, atol=1e-5)
    too_long = np.array([[0] * 3 + [1] * 9] * 2)
    with pytest.raises(ji.RequestError, match="Row 0 has a segment of 9 tokens, and at most 8 fit"):
        ji.token_logprobs(model, TOKENS, segment_ids=too_long)
    with pytest.raises(ji.RequestError, match=r"segment_ids have lengths \[5, 12\]"):
        ji.token_logprobs(model, rows, segment_ids=segment_ids[::-1])
    traced = jax.jit(
        lambda ids, temperature: ji.token_logprobs(model, TOKENS, segment_ids=ids, temperature=temperature)
    )
    is_nan = np.isnan(traced(too_long, np.array([1.0, -1.0])))
    assert is_nan[0].tolist() == [False] * 11 + [True] and is_nan[1, 4:].all()


def test_both_drivers_give_the_same_arrays_for_a_loss(llama):
    rows = [TOKENS[0].tolist(), TOKENS[1, :5].tolist()]
    params = [ji.SamplingParams(max_tokens=count, seed=count, n=2) for count in (3, 6)]
    output = ji.generate(llama, rows, None, KEY, sampling=params, max_new_tokens=6)
    expected = ji.token_logprobs(llama, output.sequences) * output.completion_mask
    np.testing.assert_allclose(output.sequence_logprobs, expected, atol=1e-4)
    completions = ji.LLM(llama, max_model_len=32).generate(rows, params)
    for name, array in vars(ji.stack_completions(completions, length=18)).items():
        np.testing.assert_allclose(array, getattr(output, name), atol=1e-4)
    assert ji.stack_completions(completions).sequences.shape == (4, 15)
    with pytest.raises(ji.RequestError, match=r"length=14 is too short.* 15 tokens"):
        ji.stack_completions(completions, length=14)
    with pytest.raises(ji.RequestError, match="Expected a list of completions"):
        ji.stack_completions([completions])
    with pytest.raises(ji.RequestError, match="are unfinished"):
        ji.stack_completions([dataclasses.replace(completions[0], finish_reason=None), completions[0]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0}, "temperature=0 must be a number above 0"),
        ({"temperature": [1, 1, 1]}, "one for each row"),
        ({"temperature": None}, "temperature=None"),
        ({"segment_ids": TOKENS[:, :3]}, r"segment_ids has shape \[2, 3\], and tokens has \[2, 12\]"),
        ({"segment_ids": TOKENS * 0.5}, "segment_ids must be integers"),
        ({"inputs_embeds": np.zeros((2, 12, 47))}, r"\[batch, length, 48\], not float64 of shape \[2, 12, 47\]"),
        ({"inputs_embeds": np.zeros((2, 11, 48))}, r"inputs_embeds has shape \[2, 11, 48\]"),
        ({"remat": "full"}, "remat='full' must be True or False"),
    ],
)
def test_bad_options_are_named(llama, options, message):
    with pytest.raises(ji.RequestError, match=message):
        ji.token_logprobs(llama, TOKENS, **options)
