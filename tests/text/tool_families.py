"""A tokenizer for each format of tool calls, with a short template that writes a reply as the family's own does."""

import functools

from jaxinfer.text.replies import reply_reader
from jaxinfer.text.tokenizer import Tokenizer
from tests.text.designs import byte_level_backend, user

_CHATML = """{{ tools | tojson }}
{%- for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\\n' }}
  {%- if m.reasoning_content %}{{ '<think>\\n' ~ m.reasoning_content ~ '\\n</think>\\n\\n' }}{% endif %}{{ m.content }}
  {%- for call in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}{{ '<tool_call>\\n' }}CALL
  {{- '\\n</tool_call>' }}{% endfor %}{{ '<|im_end|>\\n' }}
{%- endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' ~ begun }}{% endif %}"""
_JSON = """{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}"""
_XML = """{{ '<function=' ~ call.function.name ~ '>\\n' }}{% for key, value in call.function.arguments | items %}
  {{- '<parameter=' ~ key ~ '>\\n' ~ (value | tojson if value is iterable and value is not string else value) }}
  {{- '\\n</parameter>\\n' }}{% endfor %}</function>"""
_LLAMA = """{{ tools | tojson }}
{%- for m in messages %}{{ '<|start_header_id|>' ~ m.role ~ '<|end_header_id|>\\n\\n' ~ m.content }}
  {%- for call in m.tool_calls %}CALL{% endfor %}<|eot_id|>
{%- endfor %}{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"""
_GRANITE = """{{ tools | tojson }} Call with <|tool_call|>.
{%- for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>{% endfor %}
{%- if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"""
_HARMONY = """{{ tools | tojson }}
{%- for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>
  {{- m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"""
_GEMMA4 = """{{ tools | tojson }}{# <|tool_call> <tool_call|> #}
{%- for m in messages %}{{ '<|turn>' ~ m.role ~ '\\n' ~ m.content }}<turn|>{% endfor %}
{%- if add_generation_prompt %}{{ '<|turn>model\\n' }}{% endif %}"""

_OF_CHATML = ["<|im_end|>", "<|im_start|>"]
FAMILIES = {  # the template, and the special tokens with EOS first
    "hermes": (_CHATML.replace("CALL", _JSON), _OF_CHATML),
    "hermes_special": (_CHATML.replace("CALL", _JSON), [*_OF_CHATML, "<tool_call>", "</tool_call>", "</think>"]),
    "xml": (_CHATML.replace("CALL", _XML), _OF_CHATML),
    "llama": (
        _LLAMA.replace("CALL", _JSON.replace('"arguments"', '"parameters"')),
        ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"],
    ),
    "granite": (_GRANITE, ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"]),
    "harmony": (
        _HARMONY,
        [f"<|{each}|>" for each in ["return", "start", "end", "channel", "message", "constrain", "call"]],
    ),
    "gemma4": (_GEMMA4, ["<turn|>", "<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']),
    "unknown": ("{{ tools }}<|im_start|>assistant\n{{ begun }}", _OF_CHATML),
}


def make_tokenizer(family, response_template=None):
    backend, (template, special) = byte_level_backend(), FAMILIES[family]
    backend.add_special_tokens(special)
    backend.add_tokens([each for each in ("<think>", "</think>", "<tool_call>", "</tool_call>") if each not in special])
    return Tokenizer(backend, {"eos_token": special[0]}, template, response_template)


tokenizer_of = functools.cache(make_tokenizer)


def reader_of(tokenizer, tools, begun=""):
    prompt = tokenizer.encode_chat([user("What is <think>?")], tools=tools) + tokenizer.encode(begun)
    return reply_reader(tokenizer, prompt, tools)


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, required=(), **properties):
    return {"name": name, "parameters": {"type": "object", "properties": properties, "required": list(required)}}
