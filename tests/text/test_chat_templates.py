"""Conversations as people keep them get transformers' ids, and nothing in them is passed over in silence."""

import datetime
import decimal
import json
import pickle

import pytest

import jaxinfer as ji
from tests.checkpoint_files import edit_json
from tests.text.designs import CHATML, DESIGNS, assistant, call, save_design, their_chat, user

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TOOLS = [{"type": "function", "function": {"name": "tide"}}]
BARE = "{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}"


@pytest.mark.parametrize("layout", ["list", "files"])
def test_tools_get_the_template_named_for_them(tmp_path, layout):
    named = [{"name": "default", "template": BARE}, {"name": "tool_use", "template": CHATML}]
    folder = save_design("byte_level", tmp_path, chat_template=named if layout == "list" else None)
    if layout == "files":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(CHATML)
        (folder / "chat_template.jinja").write_text(BARE)
    tokenizer = ji.load_tokenizer(folder)
    assert "tide" in tokenizer.decode(tokenizer.encode_chat([user("a")], tools=TOOLS))
    for arguments in ({}, {"tools": TOOLS}, {"chat_template": "tool_use"}, {"chat_template": "{{ messages[0].role }}"}):
        assert tokenizer.encode_chat([user("a")], **arguments) == their_chat(folder, [user("a")], **arguments)
    with pytest.raises(ValueError, match=r"named 'rag'.*default, tool_use"):
        tokenizer.encode_chat([user("a")], chat_template="rag")


@pytest.mark.parametrize(
    ("messages", "arguments", "warning"),
    [
        ([user("a")], {"tools": TOOLS}, "never reads tools"),
        ([user("a")], {"documents": [{"text": "b"}]}, "never reads documents"),
        ([assistant("a", tool_calls=[call({})])], {}, "never reads tool_calls"),
        ([user("a")], {"tokenize": False}, "tokenize=False"),
        ([user("a")], {"return_assistant_tokens_mask": True}, "return_assistant_tokens_mask=True"),
        ([user("a")], {"return_tensors": "pt"}, "return_tensors='pt'"),
    ],
)
def test_what_has_no_effect_gets_a_warning(tmp_path, messages, arguments, warning):
    tokenizer = ji.load_tokenizer(save_design("byte_level", tmp_path, chat_template=BARE))
    with pytest.warns(UserWarning, match=warning) as caught:
        assert tokenizer.encode_chat(messages, **arguments) == tokenizer.encode("a<|im_end|>")
    assert {each.filename for each in caught} == {__file__}


def test_a_result_that_the_template_drops_gets_a_warning(tmp_path):
    template = "Hi {% for each in messages %}{{ each.content if each.content is string }}{% endfor %}"
    tokenizer = ji.load_tokenizer(save_design("byte_level", tmp_path, chat_template=template))
    with pytest.warns(UserWarning, match=r"json\.dumps"):
        tokenizer.encode_chat([{"role": "tool", "content": {"height": 4}}])


@pytest.mark.parametrize("name", DESIGNS)
@pytest.mark.parametrize("words", ["One river is the", "One river is the ", "One river is the One river is the\n"])
def test_continuing_the_final_message(design, design_folder, name, words):
    messages = [user("One river is the"), assistant(words)]
    ids = design(name).encode_chat(messages, continue_final_message=True)
    assert ids == their_chat(design_folder(name), messages, continue_final_message=True)
    assert design(name).decode(ids, skip_special_tokens=False).rstrip().endswith("One river is the")


def test_continuing_the_reasoning_and_what_cannot_be_continued(design, design_folder):
    tokenizer, messages = design("byte_level"), [user("a"), assistant("b", reasoning="First")]
    options = {"continue_final_message": "reasoning_content"}
    assert tokenizer.encode_chat(messages, **options) == their_chat(design_folder("byte_level"), messages, **options)
    for message, arguments in {
        "does not go with": {"continue_final_message": True, "add_generation_prompt": True},
        "needs text": {"continue_final_message": "name"},
        "leaves out the end": {"continue_final_message": True, "chat_template": "{{ messages[0].content }}"},
        "cannot be a tool": {"tools": [print]},
        "'max_length' is not": {"max_length": 5},
    }.items():
        with pytest.raises(ValueError, match=message):
            tokenizer.encode_chat(messages, **arguments)


@pytest.mark.parametrize("name", DESIGNS)
@pytest.mark.parametrize("arguments", [{"port": "Brest"}, {}])
def test_a_tool_calls_arguments_may_be_json_text(design, design_folder, name, arguments):
    expected = their_chat(design_folder(name), [user("a"), assistant("", tool_calls=[call(arguments)])])
    text = json.dumps(arguments) if arguments else ""
    assert design(name).encode_chat([user("a"), assistant(None, tool_calls=[call(text)])]) == expected


def test_a_template_that_wants_the_arguments_as_text_gets_them(tmp_path):
    template = "{% for call in messages[0].tool_calls %}{{ 'json ' + call.function.arguments }}{% endfor %}"
    tokenizer = ji.load_tokenizer(save_design("byte_level", tmp_path, chat_template=template))
    for text in ('{"port":  "Brest"}', '{"port": '):
        assert tokenizer.decode(tokenizer.encode_chat([assistant("", tool_calls=[call(text)])])) == f"json {text}"


@pytest.mark.parametrize(
    "message",
    [
        assistant("b", tool_calls=None, refusal=None),
        assistant("b", reasoning="Think"),
        assistant("b", thinking="Think", reasoning_content=None),
        {"role": "tool", "content": {"height": 4.5, "unit": "m"}},
        {"role": "tool", "content": [{"height": 4.5}, {"type": "low"}]},
        {"role": "tool", "content": 4},
        {"role": "tool", "content": ["a.txt", "b.txt"]},
        {"role": "tool", "content": []},
        {"role": "tool", "content": [{"type": "file", "name": "a.txt"}, {"type": "text", "size": 3}]},
        {"role": "tool", "content": None},
    ],
    ids=str,
)
def test_messages_as_clients_keep_them(design, design_folder, message):
    messages = [user("a"), message]
    assert design("byte_level").encode_chat(messages) == their_chat(design_folder("byte_level"), messages)


def test_the_meters_change_nothing_that_a_template_writes(tmp_path):
    template = """
    {%- macro show(value, depth=0) %}{{ '-' * depth }}{% if value is mapping %}
      {%- for key, item in value | dictsort %}{{ key }}{{ show(item, depth + 1) }}{% endfor %}
      {%- else %}{{ value }}{% endif %}{% endmacro %}
    {%- set ns = namespace(seen=[], text='') %}
    {%- for message in messages[::-1] if message.role in ('user', 'tool') %}
      {%- set ns.seen = ns.seen + [(loop.revindex, message.role)] %}{% set ns.text = ns.text ~ loop.length ~ missing %}
      {%- if loop.last %}{% break %}{% endif %}
    {%- else %}none{% endfor %}
    {%- set first, second = 2 ** 5 % 7, 1.5 * 2 %}{% set block %}{{ '%s|%03d' % ('a', first) }}{% endset %}
    {%- for item in [[1, [2]], 3] recursive %}{{ loop(item) if item is iterable else item }}{% endfor %}
    {{- ns.seen }}{{ ns.text }}{{ block | center(9) | indent(2, true) }}{{ '{}:{:>4}'.format(second, 'b') }}
    {{- show({'b': {'c': 1}, 'a': none}) }}{{ messages | map(attribute='role') | join(', ') }}{{ '+'.join(['x', 'y']) }}
    {{- messages | join(attribute='content') | replace('a', 'ab') }}{{ range(5) | batch(2) | list | tojson(indent=1) }}
    {%- filter upper %}a{% endfilter %}{{ messages | join(d='-', attribute='role') }}"""
    folder, messages = save_design("byte_level", tmp_path), [user("a"), assistant("b"), user("c")]
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    assert ji.load_tokenizer(folder).encode_chat(messages) == their_chat(folder, messages)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ '{port}'.format() }}", "KeyError"),
        ("{{ messages[0].content.index('z') }}", "ValueError"),
        ("{{ '{1}'.format(0) }}", "IndexError"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "RecursionError"),
        ("{% if %}", "is not valid"),
        ("{{ " + "(" * 2000 + ")" * 2000 + " }}", "is not valid"),
        ("{{ raise_exception('\x1b]0;a' + 'b' * 9999) }}", r"\\x1b\]0;ab{,400}\.\.\.$"),
    ],
    ids=range(7),
)
def test_whatever_a_template_raises_is_a_value_error(tmp_path, template, message):
    with pytest.raises(ValueError, match=f"The chat template .*{message}"):
        ji.load_tokenizer(save_design("byte_level", tmp_path, chat_template=template)).encode_chat([user("a")])


def test_a_template_that_writes_a_call_only_beside_no_content(tmp_path):
    """As DeepSeek-R1's does."""
    template = """{% for each in messages %}{% if each.content is none %}
        {{- 'Call ' + each.tool_calls[0].function.arguments }}{% else %}{{ each.content }}{% endif %}{% endfor %}"""
    tokenizer = ji.load_tokenizer(save_design("byte_level", tmp_path, chat_template=template))
    assert tokenizer.decode(tokenizer.encode_chat([assistant(None, tool_calls=[call('{"a": 1}')])])) == 'Call {"a": 1}'
    with pytest.warns(UserWarning, match="never reads tool_calls"):
        tokenizer.encode_chat([assistant("Wait", tool_calls=[call("{}")])])


def test_arguments_keep_their_own_behaviour(design):
    class Table(list):
        def __str__(self):
            return "a table"

    template = "{{ '%d-%d' % pair }} {{ price > 1 }} {{ '{:%Y}'.format(day) }} {{ table }}"
    values = {"pair": (1, 2), "price": decimal.Decimal(2), "day": datetime.date(1999, 1, 1), "table": Table("xy")}
    ids = design("byte_level").encode_chat([user("a")], chat_template=template, **values)
    assert design("byte_level").decode(ids) == "1-2 True 1999 a table"


def test_a_tokenizer_can_be_pickled_after_a_chat(design):
    ids = design("byte_level").encode_chat([user("<|im_end|>")])
    assert pickle.loads(pickle.dumps(design("byte_level"))).encode_chat([user("<|im_end|>")]) == ids
