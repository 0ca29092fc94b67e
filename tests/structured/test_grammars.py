"""What a grammar allows, against `re` and `jsonschema`. No model runs here."""

import itertools
import json
import re

import jsonschema
import numpy as np
import pydantic
import pytest
import tokenizers

import jaxinfer as ji
from jaxinfer.sampling.automata import DEAD
from jaxinfer.structured.compiler import Cursor, compile_settings
from tests.structured.schemas import IN_A_TABLE, INTEGER, SCHEMAS, record

EOS = 0


@pytest.fixture(scope="module")
def tokenizer():
    """Byte-level, with tokens that span JSON's punctuation and tokens that are parts of a character."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500, initial_alphabet=alphabet, special_tokens=["<eos>", "<pad>"], show_progress=False
    )
    texts = [json.dumps(each, ensure_ascii=False) for each in SCHEMAS.values()]
    backend.train_from_iterator([*texts, *["ab", "abb", "ba", "aé", "\n\n"] * 30], trainer)
    backend.add_tokens(["<think>", "</think>"])
    return ji.Tokenizer(backend, {"eos_token": "<eos>"}, None)


def cursor(tokenizer, structure, prompt=(5,)):
    return Cursor(compile_settings(ji.SamplingParams(structured_outputs=structure), tokenizer), prompt, {EOS})


def allowed(constraint, size):
    if constraint.automaton is None:
        return np.unpackbits(constraint.mask.view(np.uint8), bitorder="little")[:size] > 0
    automaton, state = constraint.automaton, constraint.state
    return np.r_[automaton.is_final[state], automaton.transitions[state, automaton.classes[1:size]] != DEAD]


def accepts(tokenizer, structure, text, prompt="a"):
    tokens = tokenizer.encode(prompt)
    place = cursor(tokenizer, structure, tokens)
    for token in [*tokenizer.encode(text), EOS]:
        if not allowed(place.after(tokens), tokenizer.vocab_size)[token]:
            return False
        tokens = [*tokens, token]
    return True


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_random_walk_through_a_schema_validates(tokenizer, name):
    rng, prompt, texts = np.random.default_rng(0), tokenizer.encode("</think>"), set()
    weights = np.array(
        [30.0 if each in b'",}]' else 1 for each in map(tokenizer.token_bytes, range(tokenizer.vocab_size))]
    )
    weights[EOS] = 100
    for _ in range(40):
        place, tokens = cursor(tokenizer, {"json": SCHEMAS[name]}, prompt), list(prompt)
        assert (place.on_host is None) == (name in IN_A_TABLE)
        while tokens[-1] != EOS and len(tokens) < 150:
            chances = weights * allowed(place.after(tokens), len(weights))
            tokens.append(int(rng.choice(len(weights), p=chances / chances.sum())))
        if tokens[-1] == EOS:
            texts.add(b"".join(map(tokenizer.token_bytes, tokens[1:-1])).decode())
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMAS[name])
    assert len(texts) > 1


@pytest.mark.parametrize(
    "pattern",
    ["a|ab", "a*?", "^a$|^bb$", "^(a|b)b?$", "(ab)*a{2}", "[^a]é?", "(?i)^A+b", r"[\^a)]{1,2}|é", "", "a{6000}|a?b/?"],
)
def test_a_regex_allows_what_re_matches(tokenizer, pattern):
    for text in ("".join(each) for length in range(5) for each in itertools.product("abé", repeat=length)):
        assert accepts(tokenizer, {"regex": pattern}, text) == bool(re.fullmatch(pattern, text)), text
    assert bool(cursor(tokenizer, {"regex": pattern}).on_host) == ("6000" in pattern)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, ["0.5", "0.001"], ["0", "0.0", "-0"]),
        ({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}, ["-0.5", "-0.001"], ["0", "-0", "-0.0"]),
        ({"type": "integer", "exclusiveMinimum": 10**9, "exclusiveMaximum": 10**9 + 2}, ["1000000001"], ["1000000000"]),
        (record(a={"type": "integer", "minimum": 0}), ['{"a":1}'], ['{"a":1,"b":2}']),
        (record(a=INTEGER) | {"additionalProperties": True}, ['{"a":1,"b":2}'], [r'{"a":1,"\u0061":"x"}']),
        ({"allOf": [record(a=INTEGER), record(b=INTEGER)]}, ['{"a":1,"b":2}'], ['{"a":1}']),
    ],
)
def test_the_edges_of_a_schema(tokenizer, schema, good, bad):
    assert [text for text in good + bad if accepts(tokenizer, {"json": schema}, text)] == good


def test_choices_are_text_and_one_may_begin_another(tokenizer):
    choices = ["a", "ab", "a.", "(a|b)*", "^[#&~-]$", "\\A", "two\nlines", " é "]
    for text in [*choices, "", "b", "abb", "ax", "é"]:
        assert accepts(tokenizer, {"choice": choices}, text) == (text in choices), text


def test_a_schema_may_be_text_or_a_pydantic_model(tokenizer):
    class Pet(pydantic.BaseModel):
        name: str
        age: int | None = None

    for schema in (Pet, json.dumps(Pet.model_json_schema())):
        assert cursor(tokenizer, {"json": schema}).on_host is None
        for text in ('{"name": "é\\n"}', '{"name":"","age":-3}', '{"name": "x", "age": null}'):
            assert accepts(tokenizer, {"json": schema}, text)
        assert not accepts(tokenizer, {"json": schema}, '{"age": 3}')
    for text in ('{"a": [[{"b":{}}], 1]}', "{}", "[]"):
        assert accepts(tokenizer, {"json_object": True}, text) == (text != "[]")


@pytest.mark.parametrize("schema", [{"enum": [7]}, {"type": "integer", "minimum": 7, "maximum": 7}])
@pytest.mark.parametrize(
    ("prompt", "good", "bad"),
    [
        ("a", ["7", "<think>8?</think>7", "<think>\n</think>\n\n7"], ["8", "\n7", "</think>7", "<think>7"]),
        ("a<think>\n", ["so é</think>\n7", "</think>7"], ["7", "a</think>8", "a</think>\n\n\n\n7", "<pad></think>7"]),
        ("<think>a b c d e", ["f</think>7"], ["7"]),
        ("<think></think>a b c d", ["7", "<think></think>7"], ["a</think>7"]),
        ("a<think>\n\n</think>\n\n", ["7"], ["<think></think>7", "a</think>7"]),
    ],
)
def test_the_grammar_begins_after_the_reasoning(tokenizer, schema, prompt, good, bad):
    assert [text for text in good + bad if accepts(tokenizer, {"json": schema}, text, prompt)] == good


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        ({"json": {"type": "text"}}, "The schema is invalid.*text"),
        ({"json": {"type": "array", "uniqueItems": True}}, "cannot be enforced.*uniqueItems"),
        ({"json": {"not": {"type": "null"}}}, "cannot be enforced.*not"),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "cannot be enforced.*oneOf"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "The schema is invalid"),
        ({"json": {"anyOf": []}}, "an empty anyOf"),
        ({"json": {"const": [2**53 + 1]}}, "too many digits"),
        ({"json": {"enum": [0.9999999999999999]}}, "too many digits"),
        ({"json": {"type": "integer", "minimum": 2**53 + 1}}, "too many digits"),
        ({"json": {"type": "object", "minProperties": 2}}, "by repeating a name"),
        ({"json": pydantic.BaseModel}, "Pydantic cannot"),
        ({"json": {"enum": []}}, "The schema is invalid"),
        ({"json": {"$ref": "#/$defs/none"}}, "The schema is invalid"),
        ({"json": {"type": "object", "properties": []}}, "The schema is invalid"),
        ({"json": "{'a': 1}"}, "The schema is not JSON"),
        ({"json": {"const": float("nan")}}, "The schema is not JSON"),
        ({"json": [1]}, "must be a dict"),
        ({"regex": "(a"}, "cannot be compiled"),
        ({"regex": "a)|(b"}, "closes a group"),
        ({"regex": "a(?=b)"}, "lookaround"),
        ({"regex": "a(^b)"}, r"has a \^ inside"),
        ({"regex": "\ud800"}, "not valid Unicode"),
        ({"choice": []}, "one or more strings"),
        ({"choice": "yes"}, "one or more strings"),
        ({"choice": ["a", ""]}, "none of them empty"),
        ({"json_object": False}, "must be one of"),
        ({"regex": "a", "choice": ["a"]}, "must be one of"),
        ({"grammar": "root ::= 'a'"}, "must be one of"),
    ],
)
def test_what_cannot_be_enforced_is_refused(tokenizer, structure, message):
    with pytest.raises(ji.RequestError, match=message):
        cursor(tokenizer, structure)
