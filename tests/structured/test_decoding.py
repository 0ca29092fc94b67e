"""Constraints in both drivers, against transformers' processors, or against `regex` on its logits."""

import dataclasses
import json
import shutil

import jax
import jsonschema
import numpy as np
import pytest
import regex
import scipy
import torch

import jaxinfer as ji
from jaxinfer.sampling.automata import Automata, Automaton
from jaxinfer.sampling.constraints import Constraint, Constraints, Widths
from jaxinfer.sampling.sampler import History
from tests import tiny
from tests.engine.audit import SIZES, audit, ids
from tests.speculation.scripted import scripted
from tests.structured.schemas import SCHEMAS
from tests.tiny_tokenizer import save_tokenizer

PROMPT, KEY, EOS, COUNT = tiny.random_tokens(9).tolist(), jax.random.key(0), 1, 16
PATTERN = "[a-f]{3}(-[0-9]{2,4}){2}"
BOUNDED = {"type": "array", "items": {"type": "integer", "minimum": 100, "maximum": 500}, "minItems": 2, "maxItems": 2}


def greedy(**options):
    return ji.SamplingParams(**{"temperature": 0, "max_tokens": COUNT} | options)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return ji.load_tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="module")
def llama(checkpoint, tmp_path_factory):
    """With the tokenizer's EOS as its stop token."""
    folder = shutil.copytree(checkpoint("llama"), tmp_path_factory.mktemp("llama") / "model")
    return ji.load(save_tokenizer(folder), dtype="float32")


@pytest.fixture(scope="module")
def reference(checkpoint):
    return tiny.Reference(checkpoint("llama"))


@pytest.fixture(scope="module")
def llm(llama, tokenizer):
    return ji.LLM(llama, tokenizer=tokenizer, **SIZES | {"max_num_seqs": 8, "num_pages": 64})


@pytest.fixture(scope="module")
def cases(reference, tokenizer):
    """Settings, each with the tokens that it must give."""

    def theirs(**options):
        options["eos_token_id"] = EOS
        output = reference.model.generate(torch.tensor([PROMPT]), max_new_tokens=COUNT, do_sample=False, **options)
        return output[0, len(PROMPT) :].tolist()

    letters = [*range(13, 39), EOS]
    others = {"suppress_tokens": [token for token in range(tiny.VOCAB) if token not in letters]}
    spelled = theirs(**others, min_new_tokens=COUNT)
    words = [tokenizer.decode(spelled[2:4]), tokenizer.decode(spelled[5:6])]
    bad = {"bad_words_ids": [tokenizer.encode(word, add_special_tokens=False) for word in words]}
    matching = []
    while EOS not in matching:
        text, logits = tokenizer.decode(matching), reference.logits([PROMPT + matching])[0, -1]
        fits = [t for t in range(3, 199) if regex.fullmatch(PATTERN, text + tokenizer.decode([t]), partial=True)]
        matching.append(max(fits + [EOS] * bool(regex.fullmatch(PATTERN, text)), key=logits.__getitem__))
    bias = {theirs()[0]: -50.0, 78: 3.0}
    found = [
        (greedy(), theirs()),
        (greedy(logit_bias=bias), theirs(sequence_bias=[[[token], value] for token, value in bias.items()])),
        (greedy(logit_bias={EOS: 100}, min_tokens=5), theirs(sequence_bias=[[[EOS], 100.0]], min_new_tokens=5)),
        (greedy(allowed_token_ids=letters, min_tokens=COUNT), spelled),
        (greedy(allowed_token_ids=letters, bad_words=words), theirs(**others, **bad)),
        (greedy(structured_outputs={"regex": PATTERN}), matching),
    ]
    assert len({tuple(tokens) for _, tokens in found}) == len(found)
    return [params for params, _ in found], [tokens for _, tokens in found]


def assert_logprobs_are_the_models(reference, tokens, logprobs):
    of_all = scipy.special.log_softmax(reference.logits([PROMPT + tokens])[0, len(PROMPT) - 1 : -1], axis=1)
    np.testing.assert_allclose(logprobs[: len(tokens)], of_all[np.arange(len(tokens)), tokens], atol=1e-4)


def right_drafts(expected):
    return scripted([(PROMPT + tokens + [0] * 32)[:32] for tokens in expected], [3, 1, 0, 3, -1, 2])


@pytest.mark.slow_except("drafts")
@pytest.mark.parametrize("way", ["plain", "drafts", "mesh"])
def test_different_settings_in_one_jitted_generate(llama, tokenizer, reference, cases, no_compilation, way):
    (params, expected), model = cases, ji.reshard(llama, ji.make_mesh(dp=2, dcp=2)) if way == "mesh" else llama
    options = {} if way == "plain" else {"num_speculative_tokens": 3, "drafter": right_drafts(expected)}

    @jax.jit
    def run(model, sampling):
        return ji.generate(model, [PROMPT] * len(params), None, KEY, max_new_tokens=COUNT, sampling=sampling, **options)

    output = jax.device_get(run(model, ji.pack_sampling(params, tokenizer=tokenizer)))
    assert [row[:count].tolist() for row, count in zip(output.tokens, output.lengths, strict=True)] == expected
    assert way == "plain" or output.num_accepted.all()
    for tokens, logprobs in zip(expected, output.logprobs, strict=True):
        assert_logprobs_are_the_models(reference, tokens, logprobs)
    stuck = greedy(structured_outputs={"choice": ["ab"]}, min_tokens=3)
    with no_compilation():
        output = jax.device_get(run(model, ji.pack_sampling([*params[:-1], stuck], tokenizer=tokenizer)))
    assert output.status.tolist() == [0] * 5 + [ji.Status.NO_TOKEN_LEFT]
    assert tokenizer.decode(output.tokens[-1, : output.lengths[-1]]) == "ab"


def test_different_settings_in_one_batch_of_the_engine(llm, reference, cases, no_compilation):
    params, expected = cases
    completions = llm.generate([PROMPT] * len(params), params)
    assert ids(completions) == expected
    for each in completions:
        assert_logprobs_are_the_models(reference, each.token_ids, each.logprobs)
    others = [*params[:-1], greedy(structured_outputs={"json": SCHEMAS["optional"]}, max_tokens=3)]
    with no_compilation():
        cut = llm.generate([PROMPT] * len(params), others)[-1]
    assert cut.finish_reason == "length" and cut.text.startswith("{")


@pytest.mark.slow_except("scripted")
@pytest.mark.parametrize("way", ["scripted", "ngram", "mtp on a mesh"])
def test_samples_are_the_same_with_drafts_preemption_and_prefix_hits(llm, llama, drafting, tokenizer, cases, way):
    params = [*cases[0][1:], greedy(structured_outputs={"json": BOUNDED})]
    params = [dataclasses.replace(each, temperature=1, top_p=0.9, seed=seed) for seed, each in enumerate(params)]
    model, mesh = (drafting, ji.make_mesh(ep=2, dcp=2)) if "mesh" in way else (llama, None)
    plain = ji.LLM(model, tokenizer=tokenizer, **SIZES) if mesh else llm
    alone = [plain.generate(PROMPT, each)[0] for each in params]
    jsonschema.validate(json.loads(alone[-1].text), BOUNDED)
    assert regex.fullmatch(PATTERN, alone[-2].text)
    drafter = right_drafts(ids(alone)) if way == "scripted" else way.split()[0]
    engine = ji.LLM(model, tokenizer=tokenizer, mesh=mesh, num_speculative_tokens=3, drafter=drafter, **SIZES)
    requests, done = [engine.add_request(PROMPT, each) for each in params[::-1]], {}
    for step in range(100):
        done |= {each.request_id: each for each in engine.step()}
        while step in (4, 6) and engine._engine.core.scheduler.running:
            engine._engine.core.scheduler.preempt_newest()
        audit(engine)
    assert [done[request].token_ids for request in requests[::-1]] == ids(alone)
    stats = engine.stats()
    assert stats.num_preemptions and stats.num_cached_tokens and (way != "scripted" or stats.acceptance_rate > 0.3)


def test_each_drafted_position_has_its_own_min_tokens_and_bad_words():
    each = [Constraint(min_tokens=3), Constraint(bad_words=[(2, 3, 4), (4, 5), (7, 2, 6)])]
    history = History(np.array([[7, 2, 0, 0]] * 2), np.array([2, 2]), np.array([1, 1]))  # 7 is the prompt
    drafts, stop_tokens = np.array([[3, 4, 3]] * 2), np.full((2, 1), EOS)
    logits = Constraints.pack(each, Widths().fitting(each), []).apply(
        None, np.zeros((2, 4, 8)), history, drafts, stop_tokens
    )
    assert np.argwhere(np.isinf(logits)).tolist() == [[0, 0, EOS], [0, 1, EOS], [1, 1, 4], [1, 2, 5]]


def test_a_row_with_no_token_left_fails_alone(llm, cases):
    stuck = [greedy(structured_outputs=each, bad_words="7") for each in ({"choice": ["17"]}, {"json": {"const": [17]}})]
    *failed, other = llm.generate([PROMPT] * 3, [*stuck, greedy()])
    assert [(each.text, each.finish_reason) for each in failed] == [("1", "error"), ("[1", "error")]
    assert failed[0].stop_reason == "no token is allowed" and other.token_ids == cases[1][0]


def test_a_stop_token_waits_for_the_end_of_the_grammar(llm, tokenizer):
    (stop,) = tokenizer.encode("b", add_special_tokens=False)
    for pattern in ("[ab]{3}", "[ab]{3}(c{5000})?"):
        params = greedy(structured_outputs={"regex": pattern}, stop_token_ids=[stop], logit_bias={stop: 100})
        (completion,) = llm.generate(PROMPT, params)
        assert (completion.text, completion.stop_reason) == ("aaa", stop)


def test_prompt_logprobs_are_whole_though_the_prompt_is_cached(llm, reference):
    prompt = tiny.random_tokens(21).tolist()
    (plain,) = llm.generate(prompt, greedy())
    of_all = scipy.special.log_softmax(reference.logits([prompt])[0], axis=1)
    *completions, single = llm.generate([prompt, prompt, [5]], [greedy(prompt_logprobs=top) for top in (0, 3, 1)])
    for top, each in zip((0, 3), completions, strict=True):
        assert each.token_ids == plain.token_ids and each.prompt_logprobs[0] is None
        for token, found, row in zip(prompt[1:], each.prompt_logprobs[1:], of_all[:-1], strict=True):
            assert found == pytest.approx({t: row[t] for t in [token, *np.argsort(-row)[:top]]}, abs=1e-4)
    assert plain.prompt_logprobs is None and single.prompt_logprobs == [None]
    first, *rest = llm.stream(prompt, greedy(prompt_logprobs=0))
    assert len(first.prompt_logprobs) == 21 and {each.prompt_logprobs for each in rest} == {None}


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "abab"),
        ({"skip_special_tokens": False}, "ab<|turn|>ab"),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "ab<|turn|>ab</s>"),
        ({"stop": "b"}, "a"),
        ({"stop": "ba", "include_stop_str_in_output": True}, "aba"),
        ({"stop": "b<|turn|>", "include_stop_str_in_output": True}, "ab"),
        ({"stop": "|>a", "skip_special_tokens": False}, "ab<|turn"),
        ({"stop": "b", "min_tokens": 1}, "a"),
        ({"stop": "b", "min_tokens": 2}, "aba"),
        ({"stop": "ba", "min_tokens": 2}, "a"),
        ({"stop": "<|turn|>", "min_tokens": 3}, "abab"),
    ],
)
def test_what_the_text_keeps(reciting, options, text):
    assert reciting.generate(PROMPT, greedy(**options))[0].text == text
    assert "".join(each.text for each in reciting.stream(PROMPT, greedy(**options))) == text


class Recite(ji.LogitsProcessor):
    tokens: jax.Array

    def init_state(self, num_rows):
        return np.zeros(num_rows, np.int32)

    def apply(self, state, logits):
        return logits + 1000 * jax.nn.one_hot(jax.numpy.take(self.tokens, state, mode="clip"), logits.shape[1])

    def advance(self, state, tokens):
        return state + 1


@pytest.fixture(scope="module")
def reciting(llama, tokenizer):
    tokens = tokenizer.encode("ab<|turn|>ab</s>", add_special_tokens=False)
    return ji.LLM(llama, tokenizer=tokenizer, max_model_len=32, logits_processors=[Recite(np.array(tokens))])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logit_bias": {3: 101}}, "numbers from -100 to 100"),
        ({"logit_bias": {-1: 1}}, "from token ids"),
        ({"logit_bias": [3]}, "must be a dict"),
        ({"logit_bias": {"211": 1}}, "has 211, outside the vocabulary"),
        ({"allowed_token_ids": []}, "one or more token ids"),
        ({"allowed_token_ids": [4, 500]}, "has 500, outside the vocabulary"),
        ({"allowed_token_ids": [13], "bad_words": ["a"]}, "leaves none"),
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "only stop tokens"),
        ({"bad_words": [" "]}, "none of them blank"),
        ({"min_tokens": COUNT + 1}, "more than max_tokens"),
        ({"prompt_logprobs": 500}, "more than the vocabulary"),
        ({"structured_outputs": {"regex": "a"}, "stop": "a"}, "do not go together"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "needs stop_token_ids"),
        ({"structured_outputs": {"regex": "aé"}}, "can spell no text"),
    ],
)
def test_bad_settings_are_named(llm, options, message):
    with pytest.raises(ji.RequestError, match=message):
        llm.generate(PROMPT, greedy(**options))


def test_generate_says_what_it_needs(llama, tokenizer):
    for sampling, message in [
        (lambda: greedy(bad_words="a"), r"pack_sampling\(params, tokenizer="),
        (lambda: greedy(prompt_logprobs=1), "ji.token_logprobs"),
        (lambda: greedy(logit_bias={300: 1}), "has 300, outside"),
        (lambda: ji.pack_sampling(greedy(structured_outputs={"json": BOUNDED}), tokenizer=tokenizer), "uses maximum"),
    ]:
        with pytest.raises(ji.RequestError, match=message):
            ji.generate(llama, [PROMPT], None, KEY, sampling=sampling())
    sampling = ji.pack_sampling(greedy(structured_outputs={"regex": "a"}), batch=2, tokenizer=tokenizer)
    with pytest.raises(ji.RequestError, match="cannot be sliced"):
        ji.generate(llama, [PROMPT], None, KEY, sampling=jax.tree.map(lambda x: x[1:], sampling))
    with pytest.raises(ji.RequestError, match="ends on a stop token, and there is none"):
        ji.generate(ji.random_model(tiny.CONFIGS["llama"]), [PROMPT] * 2, None, KEY, sampling=sampling)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        (
            {"apply": lambda self, state, logits: logits[0]},
            r"apply was given float32\[3, 211\] and returned float32\[211",
        ),
        ({"advance": lambda self, state, tokens: state + 0.5}, r"advance was given int32\[3\] and returned float32"),
        ({"init_state": lambda self, num_rows: 0}, "first axis is num_rows"),
    ],
)
def test_a_bad_processor_is_named(llama, methods, message):
    with pytest.raises(ji.RequestError, match=message):
        ji.LLM(llama, logits_processors=[type("Bad", (Recite,), methods)(np.arange(3))])
    with pytest.raises(ji.RequestError, match=r"instances of ji\.LogitsProcessor"):
        ji.generate(llama, [PROMPT], None, KEY, logits_processors=[lambda ids, logits: logits])


@pytest.mark.slow
def test_smollm_fills_every_schema_at_temperature_1(smollm):
    chats = [[{"role": "user", "content": f"Give a short example of: {name}. Answer in JSON."}] for name in SCHEMAS]
    params = [ji.SamplingParams(structured_outputs={"json": each}, max_tokens=48, seed=0) for each in SCHEMAS.values()]
    completions = ji.LLM(smollm, max_model_len=128, max_num_seqs=len(SCHEMAS)).chat(chats, params)
    assert {each.finish_reason for each in completions} <= {"stop", "length"}
    stopped = [pair for pair in zip(completions, SCHEMAS.values(), strict=True) if pair[0].finish_reason == "stop"]
    for completion, schema in stopped:
        jsonschema.validate(json.loads(completion.text), schema)
    assert len(stopped) > 30


def test_tables_that_would_not_fit_the_device_are_refused_before_they_are_made(monkeypatch):
    monkeypatch.setattr("jaxinfer.core.devices.free_memory", lambda devices: 2**30)
    large = Automaton(np.zeros(1, np.int16), np.zeros((4096, 4096), np.int16), np.zeros(4096, bool))
    with pytest.raises(ValueError, match=r"A table of 200 grammars needs 8.* Run fewer grammars"):
        Automata.stack([large] * 200)
