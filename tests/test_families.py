"""Every family against transformers, on tiny random checkpoints."""

import jax
import numpy as np
import pytest
import scipy.special

import jaxinfer as ji
from tests.tiny import CONFIGS, Reference, assert_close, random_tokens


@pytest.fixture(scope="module", params=CONFIGS)
def pair(request, checkpoint):
    folder = checkpoint(request.param)
    return ji.load(folder, dtype="float32"), Reference(folder)


def test_logits_and_logprobs(pair):
    model, reference = pair
    tokens = random_tokens(2, 270)  # past one block of queries, of logits and of the delta rule
    expected = reference.logits(tokens)
    assert_close(ji.forward(model, tokens), expected)

    logprobs = np.take_along_axis(scipy.special.log_softmax(expected[:, :-1], axis=-1), tokens[:, 1:, None], axis=-1)
    np.testing.assert_allclose(ji.token_logprobs(model, tokens), np.pad(logprobs[..., 0], ((0, 0), (1, 0))), atol=1e-4)


@pytest.mark.slow_except("llama", "qwen3_5")
def test_64_greedy_tokens(pair):
    model, reference = pair
    tokens, lengths = random_tokens(3, 100), [100, 1, 37]
    output = ji.generate(model, tokens, lengths, jax.random.key(0), max_new_tokens=64)
    assert output.tokens.tolist() == [reference.greedy(row[:n], 64) for row, n in zip(tokens, lengths, strict=True)]


@pytest.mark.slow_except("qwen3_5_moe")
def test_the_gradient_of_every_tensor(pair, tmp_path):
    assert_same_gradients(*pair, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "granite_hybrid"])
def test_the_gradient_of_every_tensor_without_remat(checkpoint, tmp_path, name):
    model = ji.load(checkpoint(name), dtype="float32")
    assert_same_gradients(model, Reference(checkpoint(name)), tmp_path, remat=False)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("qwen3_5_moe", {"dp": 2, "ep": 2, "dcp": 2}), ("granite_hybrid", {"tp": 2}), ("granite_hybrid", {"dp": 3})],
)
def test_the_gradient_of_every_tensor_on_a_mesh(checkpoint, tmp_path, name, sizes):
    model = ji.load(checkpoint(name), dtype="float32", mesh=ji.make_mesh(**sizes))
    assert_same_gradients(model, Reference(checkpoint(name)), tmp_path)


def assert_same_gradients(model, reference, folder, **options):
    """A gradient has the shape of a model, so `save` and transformers' loader give it transformers' names."""
    tokens = random_tokens(2, 70)
    ji.save(jax.jit(jax.grad(lambda model: -ji.token_logprobs(model, tokens, **options)[:, 1:].mean()))(model), folder)
    gradients = dict(Reference(folder).model.named_parameters())

    ids = reference.torch.tensor(tokens).long()
    reference.model(ids, labels=ids).loss.backward()
    expected = {name: each.grad.numpy() for name, each in reference.model.named_parameters() if each.numel()}
    assert sum(each.size for each in expected.values()) == model.num_parameters
    for name, gradient in expected.items():
        error = np.abs(gradients[name].detach().numpy() - gradient).max() / np.abs(gradient).max()
        assert error < 1e-4, name


@pytest.mark.slow_except("llama-bfloat16-0.08")
@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("llama", "bfloat16", 0.08),
        ("qwen3_5", "bfloat16", 0.08),
        ("qwen3_5", "float16", 0.01),
        ("granitemoe", "bfloat16", 0.08),
    ],
)
def test_half_precision_stays_near_float32(checkpoint, name, dtype, tolerance):
    model, tokens = ji.load(checkpoint(name), dtype=dtype), random_tokens(1, 71)
    expected = Reference(checkpoint(name)).logits(tokens)
    cache, first = ji.prefill(model, ji.init_cache(model, num_seqs=1, max_model_len=128), tokens[:, :70])
    _, second = ji.decode_step(model, cache, tokens[:, 70])
    assert model.dtype == dtype and second.logits.dtype == np.float32
    assert_close(np.stack([first.logits, second.logits], axis=1), expected[:, -2:], tolerance)

    gradients = jax.jit(jax.grad(lambda model: ji.forward(model, tokens).mean()))(model)
    assert all(np.isfinite(np.asarray(leaf, np.float32)).all() for leaf in jax.tree.leaves(gradients))


def test_token_logprobs_never_holds_all_logits():
    model = ji.random_model(CONFIGS["llama"] | {"vocab_size": 20000}, dtype="float32")
    tokens = random_tokens(512, 32)
    program = jax.jit(jax.grad(lambda model, tokens: ji.token_logprobs(model, tokens).sum())).lower(model, tokens)
    assert program.compile().memory_analysis().temp_size_in_bytes < tokens.size * 20000 * 4 / 4


def test_a_bad_id_is_an_error_or_when_traced_spoils_its_row_from_there(hybrid):
    tokens = random_tokens(2, 5)
    tokens[1, 3] = 211
    for score in (ji.forward, ji.token_logprobs):
        with pytest.raises(ValueError, match=r"211 at tokens\[1, 3\]"):
            score(hybrid, tokens)
        spoiled = np.isnan(jax.jit(score)(hybrid, tokens)).reshape(2, 5, -1).any(axis=-1)
        assert spoiled.tolist() == [[False] * 5, [False, False, False, True, True]]


def test_lengths_in_one_bucket_share_a_program(checkpoint, no_compilation):
    score = ji.token_logprobs
    model, tokens = ji.load(checkpoint("llama"), dtype="float32"), random_tokens(3, 64)
    whole = np.asarray(score(model, tokens))
    with no_compilation():
        for length in (33, 40, 47, 58, 63):
            np.testing.assert_allclose(score(model, tokens[:, :length]), whole[:, :length], atol=1e-5)
    under_jit = jax.jit(lambda model: score(model, tokens[:, :33])).trace(model).jaxpr.pretty_print()
    assert "[3,33]" in under_jit and "[3,64]" not in under_jit
