import functools
import random

import jsonschema
import llguidance
import numpy as np
import pytest

from jaxinfer.core.errors import RequestError
from tests.text.tool_families import reader_of, tokenizer_of, tool

STRING = {"type": "string", "maxLength": 6}
PLACE = {"type": "object", "properties": {"x": STRING}, "required": ["x"], "additionalProperties": False}
ODD = 'é" | /.*/ \\ \x7f %json {} // <[1]'
TOOLS = [
    tool("bare"),
    tool("texts", "abc", a={"type": "string"}, b=STRING | {"minLength": 2}, c={"pattern": r"^[a/]{2}\d$"} | STRING),
    tool(
        "scalars", "ab", a={"type": "integer", "minimum": 3, "maximum": 9}, b={"type": "boolean"}, c={"enum": [1, "2"]}
    ),
    tool("unions", "a", a={"anyOf": [{"type": "integer", "minimum": 70, "maximum": 80}, STRING | {"maxLength": 1}]}),
    tool("nested", "ab", a={"$ref": "#/$defs/place"}, b={"type": "array", "items": {"enum": ["x"]}, "maxItems": 2}),
    tool("hinted", "ab", a={"type": ["integer", "string"], "enum": [1, "a"]}, b={"type": "integer", "nullable": True}),
    tool(ODD, [ODD], **{ODD: {"const": f"{ODD}\nanswer: /.*/"}}),
]
TOOLS[4]["parameters"]["$defs"] = {"place": PLACE}
KNOWN = ["hermes", "hermes_special", "xml", "llama", "granite"]


class Vocabulary:
    """As llguidance takes one. Only the special tokens are not bytes."""

    def __init__(self, tokenizer):
        self.tokens = [tokenizer.token_bytes(each) for each in range(tokenizer.vocab_size)]
        self.eos_token_id, self.bos_token_id = tokenizer.eos_token_id, None
        self.special_token_ids = list(tokenizer._special)

    def __call__(self, text):
        return [self.tokens.index(bytes([byte])) for byte in (text if isinstance(text, bytes) else text.encode())]


@functools.cache
def vocabulary(family):
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(Vocabulary(tokenizer_of(family))))


def matcher_of(family, tools, choice):
    grammar = reader_of(tokenizer_of(family), tools).forced_grammar(choice)
    matcher = llguidance.LLMatcher(vocabulary(family), f"start: answer\n{grammar}")
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def walk(family, matcher, rng):
    """Random tokens, with a leaning to those that end a value."""
    tokenizer, ids = tokenizer_of(family), []
    ending = tokenizer.encode("\n</parameter>")
    while len(ids) < 3000:
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
        if (tokenizer.eos_token_id in allowed and rng.random() < 0.3) or allowed == [tokenizer.eos_token_id]:
            return tokenizer.decode(ids, skip_special_tokens=False)
        way_out = rng.choice([ending, tokenizer.encode('"'), tokenizer.encode("7")])
        if rng.random() < 0.7 or matcher.validate_tokens(way_out) < len(way_out):
            way_out = [rng.choice([each for each in allowed if each != tokenizer.eos_token_id])]
        assert matcher.consume_tokens(way_out), matcher.get_error()
        ids += way_out
    raise AssertionError("The grammar does not end.")


@pytest.mark.parametrize("family", KNOWN)
def test_whatever_the_grammar_allows_is_a_valid_call(family):
    rng, reader, counts = random.Random(0), reader_of(tokenizer_of(family), TOOLS), set()
    schemas = {each["name"]: each["parameters"] for each in TOOLS}
    schemas["hinted"] = tool("hinted", "ab", a={"enum": [1, "a"]}, b={"type": ["integer", "null"]})["parameters"]
    for choice in ["required", *schemas, {"type": "function", "function": {"name": "bare"}}]:
        matcher = matcher_of(family, TOOLS, choice)
        for _ in range(20 if family == "xml" or choice == "required" else 5):
            reply = reader.read(walk(family, matcher.deep_copy(), rng), final=True)
            assert not reply.content
            functions = [each["function"] for each in reply.tool_calls]
            for function in functions:
                schema = schemas[function["name"]] | {"additionalProperties": False}
                jsonschema.Draft202012Validator(schema).validate(function["arguments"])
            if choice == "required":
                counts.add(min(len(functions), 2))
            else:
                assert [each["name"] for each in functions] == [choice if isinstance(choice, str) else "bare"]
    assert counts == ({1} if family == "llama" else {1, 2})


def test_harmonys_grammar_allows_reasoning_and_then_one_valid_call():
    tokenizer, tools, rng = tokenizer_of("harmony"), TOOLS[:3], random.Random(0)
    thought = tokenizer.encode("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant")
    for begun in ([], thought):
        for each in tools:
            matcher = matcher_of("harmony", tools, each["name"])
            assert not matcher.deep_copy().consume_tokens(begun + tokenizer.encode("<|channel|>final"))
            ids = begun + tokenizer.encode("<|channel|>c")
            assert matcher.consume_tokens(ids)
            text = tokenizer.decode(ids, skip_special_tokens=False) + walk("harmony", matcher, rng)
            reply = reader_of(tokenizer, tools).read(text, final=True)
            ((name, arguments),) = (call["function"].values() for call in reply.tool_calls)
            assert (reply.content, reply.reasoning, name) == ("", "Hm." if begun else None, each["name"])
            jsonschema.validate(arguments, each["parameters"])


@pytest.mark.parametrize("family", ["hermes", "hermes_special", "xml", "llama"])
def test_the_grammar_allows_a_call_as_the_template_writes_it(family):
    tokenizer, tools = (
        tokenizer_of(family),
        [tool("f", "a", a={"type": "string"}, b={"type": "boolean"}, c=PLACE, d=STRING | {"type": ["string", "null"]})],
    )
    function = {"name": "f", "arguments": {"a": " if a < b:\n  </p>\n", "b": True, "c": {"x": "é"}, "d": "75001"}}
    message = {"role": "assistant", "tool_calls": [{"function": function}]}
    ids = tokenizer.encode_chat([message], add_generation_prompt=False)
    text = tokenizer.decode(ids[: ids.index(tokenizer.eos_token_id)], skip_special_tokens=False)
    matcher = matcher_of(family, tools, "f")
    assert matcher.consume_tokens(tokenizer.encode(text.split("\n", 1)[1].lstrip())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("family", "tools", "choice", "message"),
    [
        ("hermes", TOOLS, "missing", "nor one of the tools: bare"),
        ("hermes", TOOLS, {"type": "function"}, "nor one of the tools"),
        ("hermes", None, "required", "needs tools"),
        ("unknown", TOOLS, "required", "does not know this model's format"),
        ("hermes", [tool("f", a={"maximum": float("inf")})], "f", "cannot be enforced"),
        ("gemma4", TOOLS, "required", "Gemma 4's calls are not"),
        ("harmony", [tool("a b")], "required", "cannot hold the name"),
        ("xml", [tool("a>b")], "required", "cannot hold the name"),
        ("xml", [tool("f", a={"type": "string", "format": "date"})], "f", "no way to check 'format'"),
        ("xml", [tool("f", a={"type": "string", "pattern": "a)|(.*"})], "f", "unbalanced"),
        ("xml", [tool("f", a={"$ref": "#"})], "f", "must point into"),
    ],
)
def test_what_cannot_be_enforced_is_refused(family, tools, choice, message):
    with pytest.raises(RequestError, match=message):
        reader_of(tokenizer_of(family), tools).forced_grammar(choice)


@pytest.mark.parametrize(("value", "allowed"), [("x", True), ("75", True), ("7", False)])
def test_a_bare_text_cannot_pass_for_a_number_outside_its_bounds(value, allowed):
    ids = tokenizer_of("xml").encode(f"<tool_call>\n<function=unions>\n<parameter=a>\n{value}\n</parameter>\n")
    assert (matcher_of("xml", TOOLS, "unions").validate_tokens(ids) == len(ids)) == allowed
