"""It changes nothing where a text is cut: into prompt and answer, into rounds, or into context and continuation."""

import dataclasses
import functools
import random

import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer.api.request_builder import RequestBuilder
from jaxinfer.engine.calls import Stream
from jaxinfer.engine.request import OutputMode
from tests.engine.test_streaming import Dictation
from tests.text.designs import DESIGNS, VOCAB, random_text, their_chat, their_tokenizer, user
from tests.tiny import CONFIGS

LENGTH = 128


@pytest.fixture(scope="module")
def model():
    return ji.random_model(CONFIGS["llama"] | {"vocab_size": VOCAB}, dtype="float32")


@pytest.fixture(scope="module")
def llm(model, design):
    return functools.cache(lambda name: ji.LLM(model, tokenizer=design(name), max_model_len=LENGTH))


def stream(model, tokenizer, prompt, answer, rng, stop=()):
    """The pieces of a stream in which the model writes `answer`, in rounds of random lengths."""
    builder = RequestBuilder(model.config, tokenizer, 999, 0)
    samples = builder.samples(builder.prompts(prompt), ji.SamplingParams(stop=stop), 0, OutputMode.STREAM)
    return list(Stream(Dictation(answer, rng), samples))


@pytest.mark.parametrize("prompt", ["a 똠똠똠", "a 🦀🦀\n"])
def test_an_answer_in_bytes_after_a_prompt_in_bytes(model, design, prompt):
    tokenizer = design("byte_fallback")
    answer = tokenizer.encode("똠똠")[2:]  # without the BOS and the space
    assert "".join(piece.text for piece in stream(model, tokenizer, prompt, answer, random.Random(0))) == "똠똠"
    pieces = stream(model, tokenizer, prompt, answer, random.Random(0), stop="똠")
    assert (pieces[-1].finish_reason, sum(len(piece.token_ids) for piece in pieces)) == ("stop", 3)


@pytest.mark.parametrize("name", DESIGNS)
def test_the_streamed_text_is_the_whole_text_at_any_cut(model, design, name):
    """Each character goes to the token that holds its last byte, which the encoding's offsets tell."""
    tokenizer = design(name)
    for seed in range(150):
        rng = random.Random(seed)
        text = "a" + random_text(rng, 9)
        encoding = tokenizer._backend.encode(text)
        ids, starts = encoding.ids, [start for start, _ in encoding.offsets] + [len(text)]
        for cut in range(1 + (name == "byte_fallback") * 2, len(ids)):
            end = rng.randint(cut + 1, len(ids))
            pieces = [piece.text for piece in stream(model, tokenizer, ids[:cut], ids[cut:end], rng)]
            half = "\ufffd" * (encoding.offsets[end - 1][1] > starts[end])
            assert "".join(pieces) == text[starts[cut] : starts[end]] + half, (seed, cut)


@pytest.mark.parametrize("name", DESIGNS)
def test_any_tokens_give_one_text_in_any_rounds_and_end_at_the_first_stop_string(model, design, name):
    tokenizer = design(name)
    for seed in range(300):
        rng = random.Random(seed)
        prompt, answer = tokenizer.encode("a"), rng.choices(range(tokenizer.vocab_size + 9), k=30)
        shown = [token for token in answer if tokenizer.decode([prompt[-1], token]) != "a"]
        whole = b"".join(map(tokenizer.token_bytes, shown)).decode(errors="replace")
        assert "".join(piece.text for piece in stream(model, tokenizer, prompt, answer, rng)) == whole
        start = rng.randrange(len(whole) - 4)
        stop = whole[start : start + rng.randint(1, 3)]
        pieces = stream(model, tokenizer, prompt, answer, rng, stop=[stop, "never"])
        assert "".join(piece.text for piece in pieces) == whole[: whole.index(stop)]
        assert [piece.stop_reason for piece in pieces] == [None] * (len(pieces) - 1) + [stop]


def test_text_that_spells_a_special_token_stays_before_a_stop_string_that_has_one(model, design):
    tokenizer = design("byte_level")
    answer = [token for part in ("<|im_", "start|> a", "<|im_start|>b c") for token in tokenizer.encode(part)]
    pieces = stream(model, tokenizer, "x", answer, random.Random(0), stop="a<|im_start|>b")
    assert "".join(piece.text for piece in pieces) == "<|im_start|> "


def test_a_completion_says_what_ended_it(llm):
    llm, params = llm("byte_level"), ji.SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
    (whole,) = llm.generate("hello", params)
    stop, token = whole.text[5:8], whole.token_ids[3]
    settings = [
        params,
        dataclasses.replace(params, stop=["never", stop]),
        dataclasses.replace(params, stop_token_ids=[token]),
    ]
    assert [each.stop_reason for each in llm.generate(["hello"] * 3, settings)] == [None, stop, token]
    ended = [each for each in llm.generate("a", ji.SamplingParams(seed=0, n=16)) if each.finish_reason == "stop"]
    assert {each.stop_reason for each in ended} == {llm.tokenizer.eos_token_id}


def assert_scores(llm, result, ids):
    """That the result is of the end of these tokens, given all before it."""
    count = len(result.token_ids)
    assert count and result.token_ids == ids[-count:]
    expected = ji.token_logprobs(llm.model, [ids + [0] * (LENGTH - len(ids))])[0, len(ids) - count : len(ids)]
    np.testing.assert_allclose(result.logprobs, expected, atol=1e-5)


@pytest.mark.parametrize("name", DESIGNS)
def test_a_contexts_last_space_goes_with_the_continuation(llm, name):
    spaced = llm(name).loglikelihood("The largest planet is ", ["Jupiter", "Mars"])
    expected = llm(name).loglikelihood("The largest planet is", [" Jupiter", " Mars"])
    assert [each.token_ids for each in spaced] == [each.token_ids for each in expected]
    assert [each.total for each in spaced] == pytest.approx([each.total for each in expected])


@pytest.mark.parametrize("name", DESIGNS)
def test_loglikelihood_scores_the_joined_text(llm, design_folder, name):
    llm, theirs, rng = llm(name), their_tokenizer(design_folder(name)), random.Random(0)
    texts = ["hello, " + random_text(rng) for _ in range(80)]
    pairs = [
        ("hello wor", "ld"),
        *((text[:cut], text[cut:]) for text in texts for cut in [rng.randrange(6, len(text))]),
    ]
    for (context, continuation), result in zip(pairs, llm.loglikelihood(*zip(*pairs, strict=True)), strict=True):
        joined, given = theirs.encode(context + continuation), theirs.encode(context.rstrip())
        assert_scores(llm, result, joined)
        split = len(joined) - len(result.token_ids)
        assert given[:split] == joined[:split] and given[split : split + 1] != [joined[split]]


@pytest.mark.parametrize("name", DESIGNS)
@pytest.mark.parametrize("continuation", ["ld", " world", "\n똠", "  a"])
def test_a_text_after_token_ids_or_a_conversation_gains_no_space(llm, design_folder, name, continuation):
    llm, theirs = llm(name), their_tokenizer(design_folder(name))
    for context, ids in [
        (theirs.encode("hello wor"),) * 2,
        ([user("a")], their_chat(design_folder(name), [user("a")])),
    ]:
        (result,) = llm.loglikelihood(context, continuation)
        assert theirs.decode(ids + result.token_ids) == theirs.decode(ids) + continuation
        assert_scores(llm, result, ids + result.token_ids)


def test_a_first_token_that_spans_both_and_an_empty_continuation(llm):
    llm = llm("byte_level")
    spanned, empty = llm.loglikelihood(["hel", "hello "], ["lo", ""])
    assert_scores(llm, spanned, llm.tokenizer.encode("hel") + llm.tokenizer.encode("lo"))
    assert (empty.token_ids, empty.total) == ([], 0)


def test_a_call_of_the_wrong_kind_gets_advice_that_helps(llm):
    llm = llm("byte_level")
    for several in (["a", "b"], [[user("a")], [user("b")]], [[1], [2]]):
        with pytest.raises(ValueError, match=r"takes one prompt.*add_request"):
            llm.stream(several)
    with pytest.raises(ValueError, match="the messages before it as the context"):
        llm.loglikelihood([user("a")], [{"role": "assistant", "content": "b"}])


def test_an_iterator_of_tools_serves_every_conversation_of_a_call(llm):
    llm, tools = llm("added_tokens"), [{"name": "tide"}]
    answers = llm.chat([[user("a")]] * 2, ji.SamplingParams(max_tokens=1), chat_template_kwargs={"tools": iter(tools)})
    assert [each.prompt_token_ids for each in answers] == [llm.tokenizer.encode_chat([user("a")], tools=tools)] * 2
