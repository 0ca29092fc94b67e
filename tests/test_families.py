"""Every row of tests/family_table.py against transformers, on tiny random checkpoints."""

import copy

import jax
import numpy as np
import peft
import pytest
import scipy.special

import jaxinfer as ji
from jaxinfer.models.families import FAMILIES
from tests.doc_examples import read
from tests.engine.audit import SIZES, greedy, ids
from tests.family_table import PAGE, QUICK, TABLE, support_page
from tests.research.adapters import trained
from tests.speculation.scripted import scripted
from tests.tiny import CONFIGS, Reference, assert_close, random_tokens, stored_buffers


@pytest.fixture(scope="module", params=CONFIGS)
def pair(request, checkpoint):
    folder = checkpoint(request.param)
    return ji.load(folder, dtype="float32"), Reference(folder)


def test_every_family_has_a_row_and_the_docs_have_the_table():
    described = {id(FAMILIES[row.config["model_type"]]) for row in TABLE.values() if row.models}
    assert [name for name, family in FAMILIES.items() if id(family) not in described] == []
    assert read(PAGE) == support_page(), "Run python -m tests.family_table."


@pytest.mark.slow_except(*QUICK)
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
    options = {"sampling": greedy(64)} if model.config.stop_token_ids else {}  # n-grams need an EOS, which is passed
    output = ji.generate(model, tokens, lengths, jax.random.key(0), max_new_tokens=64, **options)
    expected = [reference.greedy(row[:n], 64, eos_token_id=None) for row, n in zip(tokens, lengths, strict=True)]
    assert output.tokens.tolist() == expected
    np.testing.assert_allclose(output.logprobs[0], logprobs_after(reference, tokens[0], output.tokens[0]), atol=1e-4)


def logprobs_after(reference, prompt, tokens):
    """A random model may repeat one token whatever its cache holds, and its log-probabilities still tell."""
    logits = reference.logits([[*prompt, *np.asarray(tokens)]])[0, len(prompt) - 1 : -1]
    return scipy.special.log_softmax(logits, axis=-1)[np.arange(len(tokens)), np.asarray(tokens)]


def continuations_with_no_tie(reference):
    """Where the reference's two best logits differ only by rounding, either token would be right."""
    for seed in range(5):
        prompts = random_tokens(3, 21, seed=seed).tolist()
        expected = [reference.greedy(prompt, 100, eos_token_id=None) for prompt in prompts]
        logits = np.sort(reference.logits(np.hstack([prompts, expected]))[:, 20:-1])
        if (logits[..., -1] - logits[..., -2]).min() > 1e-5:
            return prompts, expected
    raise AssertionError("Every seed has a tie.")


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["one", "mesh"])
def test_drafts_a_prefix_hit_and_preemption(pair, devices):
    model, reference = pair
    if devices == "mesh":
        model = ji.reshard(model, ji.make_mesh(dcp=2, ep=2 if model.config.mixtures else 1))
    prompts, expected = continuations_with_no_tie(reference)
    drafter = scripted([prompt + tokens for prompt, tokens in zip(prompts, expected, strict=True)], [3, 0, 1, -1, 2])
    sizes = SIZES | {"max_model_len": 128, "num_pages": 16 if devices == "mesh" else 32}  # room for one that long
    llm = ji.LLM(model, num_speculative_tokens=3, drafter=drafter, **sizes)
    llm.warm_up([4])

    llm.generate(prompts[0], greedy(1))
    completions = llm.generate(prompts, greedy(100))
    assert ids(completions) == expected
    for prompt, each in zip(prompts, completions, strict=True):
        np.testing.assert_allclose(each.logprobs, logprobs_after(reference, prompt, each.token_ids), atol=1e-4)
    assert completions[0].num_cached_tokens == 20
    assert sum(each.num_drafted for each in completions) > sum(each.num_accepted for each in completions) > 40
    assert llm.stats().num_preemptions > 0 and not any(use.in_use for use in llm.stats().pools.values())


@pytest.mark.slow
def test_int8(pair, tmp_path, recwarn):
    """transformers runs the rounded weights, and reads the quantised ones unless `save` has warned that it cannot."""
    model, tokens = ji.quantize(pair[0], "int8"), random_tokens(1, 30)
    ji.save(ji.quantize(model, "none"), tmp_path / "wide")
    expected = Reference(tmp_path / "wide").logits(tokens)
    assert 1e-4 < np.median(np.abs(expected - pair[1].logits(tokens))) / np.abs(expected).max() < 0.02
    ji.save(model, tmp_path / "int8")
    for each in (model, ji.load(tmp_path / "int8", dtype="float32")):
        assert_close(ji.forward(each, tokens), expected)
    has_warned = any("transformers fails" in str(each.message) for each in recwarn)
    assert has_warned == bool(model.config.ngrams)
    if not has_warned:
        assert_close(Reference(tmp_path / "int8").logits(tokens), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_every_module(pair, tmp_path):
    model, tokens = pair[0], random_tokens(1, 30)
    ji.save(model, tmp_path / "base")
    ji.save_adapter(trained(model), tmp_path / "adapter")
    theirs = Reference(tmp_path / "base")
    theirs.model = peft.PeftModel.from_pretrained(theirs.model, tmp_path / "adapter")
    expected, adapter = theirs.logits(tokens), ji.load_adapter(model, tmp_path / "adapter")
    assert np.abs(expected - pair[1].logits(tokens)).max() > 0.1
    adapted = ji.with_adapter(model, adapter)
    _, cached = ji.prefill(adapted, ji.init_cache(adapted, num_seqs=1, max_model_len=32), tokens)
    assert_close(cached.logits, expected[:, -1])
    for each in (adapted, ji.merge_adapter(model, adapter)):
        assert_close(ji.forward(each, tokens), expected)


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


def tokens_with_a_stable_gradient(reference):
    """An n-gram's gate takes the square root of a match. Near 0 that is so steep that rounding decides its gradient."""
    model, normed = copy.deepcopy(reference.model), []
    for name, module in model.named_modules():
        if name.endswith(("ple.norm_query", "ple.norm_key")):
            module.register_forward_hook(lambda _, __, output: normed.append(output.detach().numpy()))
    size = model.config.hidden_size
    for seed in range(50):
        normed.clear()
        model(reference.torch.tensor(tokens := random_tokens(2, 70, seed=seed)).long())
        matches = (np.stack(normed[::2]) * np.stack(normed[1::2])).reshape(-1, size).sum(axis=1) / size**0.5
        if np.abs(matches).min() > 2e-3:
            return tokens
    raise AssertionError("Every seed has a match near 0.")


def assert_same_gradients(model, reference, folder, **options):
    """A gradient has the shape of a model, so `save` and transformers' loader give it transformers' names."""
    tokens = tokens_with_a_stable_gradient(reference) if model.config.ngrams else random_tokens(2, 70)
    ji.save(jax.jit(jax.grad(lambda model: -ji.token_logprobs(model, tokens, **options)[:, 1:].mean()))(model), folder)
    gradients = dict(Reference(folder).model.named_parameters())

    ids = reference.torch.tensor(tokens).long()
    reference.model(ids, labels=ids).loss.backward()
    weights = {name: each for name, each in reference.model.named_parameters() if each.numel()}
    for name in [name for name in weights if ".indexer." in name]:  # it only chooses
        assert weights[name].grad is None and not gradients[name].any(), name
    expected = {name: each.grad.numpy() for name, each in weights.items() if ".indexer." not in name}
    untrained = sum(each.numel() for each in stored_buffers(reference.model).values())
    assert sum(each.numel() for each in weights.values()) + untrained == model.num_parameters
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
        *((name, "bfloat16", 0.08) for name in ("gpt2", "olmo3", "gpt_oss", "deepseek_v3")),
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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4-moe"])
def test_gemma_in_bfloat16_is_as_near_float32_as_in_transformers(checkpoint, name):
    """The tiny ones have large attention scores, so that rounding moves their logits far in any implementation."""
    tokens, reference = random_tokens(4, 70), Reference(checkpoint(name))
    expected, ours = reference.logits(tokens), ji.forward(ji.load(checkpoint(name), dtype="bfloat16"), tokens)
    theirs = type(reference.model).from_pretrained(checkpoint(name), dtype="bfloat16", experts_implementation="eager")
    theirs = theirs(reference.torch.tensor(tokens).long()).logits.detach().float().numpy()
    assert np.abs(ours - expected).mean() < 1.25 * np.abs(theirs - expected).mean()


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
