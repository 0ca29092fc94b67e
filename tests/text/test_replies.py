import json
import pickle
import random
import time
import warnings

import pytest
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

import jaxinfer as ji
from jaxinfer.text.replies import Reply, reply_reader
from tests.text.designs import assistant, save_design, user
from tests.text.tool_families import FAMILIES, call, make_tokenizer, reader_of, tokenizer_of, tool

THEIRS = {
    family: next(template for types, template in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types)
    for family, model_type in (("hermes", "qwen3"), ("xml", "qwen3_5"))
}
TYPES = {"s": "string", "i": "integer", "n": "number", "b": "boolean", "o": "object", "u": ["integer", "string"]}
TOOLS = [tool("f", z={"type": "array", "nullable": True}, **{key: {"type": each} for key, each in TYPES.items()})]


def hermes(name="f", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def xml(name="f", **arguments):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def streamed(reader, text):
    """The reply, once what each beginning of the text gives is seen to be a beginning of the next."""
    replies = [reader.read(text[:end], final=False) for end in range(len(text) + 1)]
    last = reader.read(text, final=True)
    for early, late in zip(replies, [*replies[1:], last], strict=True):
        assert late.content.startswith(early.content), text
        assert (late.reasoning or "").startswith(early.reasoning or ""), text
        assert late.tool_calls[: len(early.tool_calls)] == early.tool_calls, text
    return last


def theirs(template, text, begun=""):
    message = parse_response(text, template, prefix=f"<|im_start|>assistant\n{begun}", tools=TOOLS)
    return Reply(message.get("content", ""), message.get("reasoning_content"), message.get("tool_calls", []))


@pytest.mark.parametrize("from_checkpoint", [False, True])
@pytest.mark.parametrize(("family", "write"), [("hermes", hermes), ("xml", xml)])
def test_replies_are_read_as_transformers_reads_them(family, write, from_checkpoint):
    tokenizer = make_tokenizer("unknown", THEIRS[family]) if from_checkpoint else tokenizer_of(family)
    typed = write(s="12", i="3.0", n="1e3", b="True", o='{"a": [1]}', u="7", z="None", extra="1")
    for begun, text in [
        ("", " 1 < 2, <tool> é🦀\n"),
        ("", f"<think>\nNot {write()} yet\n</think>\n\nLook:\n\n{typed}\n{write('g')}"),
        ("<think>\n", f"Hm.\n</think>\n\n{write(s='a b', i='x', n='2.0', b='no', o='[]', z='[1]')}"),
        ("<think>\n", "Cut off </thi"),
        ("<think>\n\n</think>\n\n", "Yes."),
        ("<think>" + "A long thought. " * 9, "More.</think>Yes."),
        ("One river is", " the Nile."),
    ]:
        reply = streamed(reader_of(tokenizer, TOOLS, begun), text)
        assert repr(reply) == repr(theirs(THEIRS[family], f"{text}<|im_end|>" if "Cut" not in text else text, begun))


@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_gemma4s_replies_are_read_as_transformers_reads_them(from_checkpoint):
    template = _RESPONSE_TEMPLATE_FALLBACKS["gemma4",]
    reader = reader_of(make_tokenizer("gemma4", template if from_checkpoint else None), TOOLS)
    arguments = """{s:'a "b", c: {d:\n', i:3, o:{x:[1.5, 'y', null], z:true}}""".replace("'", '<|"|>')
    for text in [
        "<|channel>thought\nHm.<channel|>Yes.",
        f"Look:<|tool_call>call:f{arguments}<tool_call|><|tool_call>call:g{{}}<tool_call|>",
    ]:
        message = parse_response(f"{text}<turn|>", template, prefix="<|turn>model\n", tools=TOOLS)
        expected = Reply(message["content"], message.get("reasoning_content"), message.get("tool_calls", []))
        assert streamed(reader, text) == expected
    assert streamed(reader, "<|tool_call>call:f{s:a}<tool_call|>") == Reply("call:f{s:a}", None, [])


THOUGHT = "<|channel|>analysis<|message|>Hm, to=f.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>1 < 2", Reply("1 < 2", "Hm, to=f.", [])),
        ('<|channel|>final <|constrain|>json<|message|>{"a": 1}', Reply('{"a": 1}', None, [])),
        ("<|channel|>analysis<|message|>Cut off", Reply("", "Cut off", [])),
        (
            THOUGHT + '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"i": "1"}',
            Reply("", "Hm, to=f.", [call("f", i=1)]),
        ),
        (
            ' to=functions.f<|channel|>commentary json<|message|>{"s": "<|end|>"}',
            Reply("", None, [call("f", s="<|end|>")]),
        ),
        (
            "<|channel|>commentary<|message|>Wait.<|end|>"
            "<|start|>assistant to=functions.g<|channel|>commentary<|message|>{}",
            Reply("Wait.", None, [call("g")]),
        ),
        ('<|channel|>commentary to=functions.f<|message|>{"s', Reply('commentary to=functions.f{"s', None, [])),
    ],
)
def test_harmonys_channels(text, reply):
    assert streamed(reader_of(tokenizer_of("harmony"), TOOLS), text) == reply


def test_text_and_whole_calls_do_not_wait_for_the_end():
    reader = reader_of(tokenizer_of("hermes"), TOOLS)
    assert reader.read("<think>a b </th", final=False) == Reply("", "a b", [])
    assert reader.read("a < b <|im_start|>c\ufffd", final=False) == Reply("a < b c", None, [])
    assert reader.read(f"a {hermes()}{hermes()[:-1]}", final=False) == Reply("a", None, [call("f")])
    assert reader.read("<tool_call>{x}</tool_call> a", final=False).content == "<tool_call>{x}</tool_call> a"
    assert reader_of(tokenizer_of("llama"), TOOLS).read('{"name": "Bo", "age', final=False).content.endswith("age")


@pytest.mark.parametrize(
    ("family", "text"),
    [
        *(("hermes", f"<tool_call>{body}</tool_call>") for body in ["", "{'name': 'f'}", "[]", '"function"', "3"]),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "s": "a"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f"} and</tool_call>'),
        ("hermes", hermes(o=json.loads("[" * 120 + "]" * 120))),
        ("hermes", hermes(s="a")[:-3]),
        ("xml", xml(s="a").replace("</parameter>", "")),
        ("xml", xml(s="a").replace("<function=f>", "")),
        ("llama", '{"name": "f", "parameters": {"s": "a"}'),
    ],
)
def test_a_malformed_call_stays_text(family, text):
    assert streamed(reader_of(tokenizer_of(family), TOOLS), text) == Reply(text, None, [])


@pytest.mark.parametrize(
    ("family", "text", "content", "calls"),
    [
        ("hermes", f"a<tool_call>{{{hermes()}b", "a<tool_call>{b", [call("f")]),
        ("hermes", hermes(s="</tool_call> <|im_end|>"), "", [call("f", s="</tool_call> <|im_end|>")]),
        ("hermes_special", f"a<|im_start|>\n{hermes(i=1)}", "a", [call("f", i=1)]),
        ("xml", xml(s="\n    pass\n"), "", [call("f", s="\n    pass\n")]),
        ("llama", '{"name": "f", "parameters": {"i": "1"}}', "", [call("f", i=1)]),
        ("llama", 'a<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', "a", [call("f")]),
        ("granite", '<|tool_call|>[{"name": "f", "arguments": {}}, {"name": "g"}]', "", [call("f"), call("g")]),
        ("granite", '<tool_call>[{"arguments": {"s": "a"}, "name": "f"}]', "", [call("f", s="a")]),
        ("granite", '<|tool_call|>[{"name": "f"', '[{"name": "f"', []),
        ("unknown", f" <think>a<|im_start|>{hermes()} ", f" <think>a{hermes()} ", []),
    ],
)
def test_each_format(family, text, content, calls):
    assert streamed(reader_of(tokenizer_of(family), TOOLS), text) == Reply(content, None, calls)


def test_llamas_json_is_an_answer_where_there_are_no_tools():
    text = '{"name": "f", "parameters": {}}'
    assert reader_of(tokenizer_of("llama"), None).read(text, final=True) == Reply(text, None, [])


def test_only_the_open_turn_of_the_prompt_counts():
    tokenizer = tokenizer_of("hermes")
    closed = tokenizer.encode_chat([user("a"), assistant("<think>b")], add_generation_prompt=False)
    assert reply_reader(tokenizer, closed, None).read("c", final=True) == Reply("c", None, [])
    reader = reply_reader(tokenizer, tokenizer.encode("Bot: <think>\n"), None, "{{ 'Bot: <think>' }}")
    assert reader.read(f"a</think>{hermes()}", final=True) == Reply(hermes(), "a", [])


@pytest.mark.parametrize("family", [*FAMILIES, *(f"{each} template" for each in THEIRS)])
def test_any_text_streams(family):
    name = family.removesuffix(" template")
    reader = reader_of(tokenizer_of(name) if name == family else make_tokenizer("unknown", THEIRS[name]), TOOLS)
    pieces = ["<think>", "</think>", "<tool_call>", "</tool_call>", hermes(), xml(s="a"), *FAMILIES[name][1]]
    pieces += ['{"name": "f", "parameters": {}}', "<function=f>", "</function>", *'\n\n a<"{}[]\\']
    rng = random.Random(0)
    for _ in range(40):
        streamed(reader, "".join(rng.choices(pieces, k=7)))


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", f"<think>\nHm.\n</think>\n\nLook:\n{hermes(s='é', o={'a': [1.5]})}\n{hermes()}"),
        ("xml", "<think>\nHm.\n</think>\n\n" + xml(s="  a\n  b\n", b=True, n=2.0, o='{"a": null}', z=None)),
        ("llama", '{"name": "f", "parameters": {"i": 1}}'),
    ],
)
def test_a_reply_goes_back_into_the_conversation_as_it_was_written(family, text):
    tokenizer = tokenizer_of(family)
    reply = reader_of(tokenizer, TOOLS).read(text, final=True)
    assert reply.tool_calls
    before, after = (
        tokenizer.decode(tokenizer.encode_chat(messages, tools=TOOLS), skip_special_tokens=False)
        for messages in ([user("a")], [user("a"), {"role": "assistant", **vars(reply)}])
    )
    assert after.startswith(before + text + FAMILIES[family][1][0])


def test_the_checkpoints_response_template_comes_first(tmp_path):
    function = {"name": "{tool}", "arguments": "{input.args}"}
    calls = {"open": ["RUN", "RUN:"], "close_pattern": r";<\|im_end\|>", "content": "json", "transform_each": True}
    fields = {
        "reasoning_content": {"open": ["[plan]", "[plan]::"], "close_pattern": r"\[/plan\](?:\n\n)?"},
        "tool_calls": calls | {"transform": {"type": "function", "function": function}},
        "content": {"content_args": {"strip": False}},
    }
    template = {"start_anchor_pattern": r"assistant\n", "fields": fields}
    tokenizer = ji.load_tokenizer(save_design("byte_level", tmp_path, response_template=template))
    text = '[plan]:: a [/plan]\n\n b RUN:[{"tool": "f", "input": {"args": {"i": "1"}}}];'
    reply = streamed(reader_of(pickle.loads(pickle.dumps(tokenizer)), TOOLS), text)
    assert reply == theirs(template, f"{text}<|im_end|>") == Reply(" b ", "a", [call("f", i=1)])
    del tokenizer._response_template  # as in an older pickle
    assert reader_of(pickle.loads(pickle.dumps(tokenizer)), TOOLS).read(text, final=True).content == text


def test_a_long_reply_takes_linear_time():
    reader, start = reader_of(make_tokenizer("unknown", THEIRS["xml"]), TOOLS), time.thread_time()
    reader.read("a few words " * 20_000 + "\n" * 50_000 + ".", final=False)
    assert time.thread_time() - start < 1  # it takes a millisecond


def test_a_checkpoints_template_for_xml_keeps_the_indentation_too():
    reader = reader_of(make_tokenizer("unknown", THEIRS["xml"]), TOOLS)
    assert reader.read(xml(s="  a "), final=True).tool_calls == [call("f", s="  a ")]


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"fields": []},
        {"fields": {"tool_calls": {"open": "a", "content": "kv-lines"}}},
        {"fields": {"content": {"close_pattern": "("}}},
    ],
)
def test_a_response_template_that_is_not_supported_gives_one_warning(change):
    tokenizer = make_tokenizer("hermes", THEIRS["hermes"] | change)
    with pytest.warns(UserWarning, match="cannot use this checkpoint's response_template"):
        assert reader_of(tokenizer, None).read("a", final=True).content == "a"
    with warnings.catch_warnings(action="error"):
        assert reader_of(tokenizer, TOOLS).read(hermes(), final=True).tool_calls == [call("f")]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("spell", [dict, json.dumps])
def test_granites_calls_go_back_into_the_conversation(spell):
    tokenizer, arguments = tokenizer_of("granite"), {"s": "é<|end_of_text|>"}
    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": spell(arguments)}}]
    ids = tokenizer.encode_chat([user("a"), assistant(None, tool_calls=calls)], tools=TOOLS)
    assert '<tool_call>[{"name": "f", "arguments": {"s": "é<|end_of_text|>"}}]' in tokenizer.decode(ids)
    assert ids.count(tokenizer.eos_token_id) == 2


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("<｜Assistant｜></think>", "Yes", Reply("Yes", None, [])),
        ("<|assistant|></think>", "Yes", Reply("Yes", None, [])),
        ("<|assistant|><think>So", " hm.</think>Yes", Reply("Yes", "hm.", [])),
        ("What is <|im_start|>assistant\n here?<|assistant|><think>", "Hm.</think>Yes", Reply("Yes", "Hm.", [])),
    ],
)
def test_deepseeks_and_glms_turns(monkeypatch, prompt, text, expected):
    monkeypatch.setitem(FAMILIES, "unknown", ("{{ messages }}<think></think>", ["<|im_end|>"]))
    tokenizer = make_tokenizer("unknown")
    reply = reply_reader(tokenizer, tokenizer.encode(prompt), None).read(text, final=True)
    assert reply.content == expected.content and (reply.reasoning or "").endswith(expected.reasoning or "")


@pytest.mark.filterwarnings("ignore:This chat template never reads")
def test_harmony_takes_back_a_reply_with_reasoning_content_and_a_call(monkeypatch):
    """Its published template refuses those three together, and an empty list of calls."""
    template, special = FAMILIES["harmony"]
    strict = (
        "{% for each in messages if 'tool_calls' in each %}{{ each.tool_calls[0].function.name }}({{ each.thinking }})"
        "{% if each.content and each.thinking %}{{ raise_exception('both') }}{% endif %}{% endfor %}"
    )
    monkeypatch.setitem(FAMILIES, "harmony", (strict + template, special))
    tokenizer, reply = make_tokenizer("harmony"), assistant("Wait.", reasoning="Hm.", tool_calls=[call("f")])
    ids = tokenizer.encode_chat([user("a"), assistant("b", tool_calls=[]), user("c"), reply])
    assert tokenizer.decode(ids).startswith("f(Hm.\n\nWait.)")
