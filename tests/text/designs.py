"""Small tokenizers of the three designs that checkpoints have, each with a template in the manner of its family."""

import json
import random
from typing import NamedTuple

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

CORPUS = "hello world, the largest planet is Jupiter and not Mars.\nOne river is the Nile. user assistant system 12 é"
VOCAB = 512  # of a model that fits them all

CHATML = """
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}{% endfor %} Call one inside <tool_call></tool_call>.<|im_end|>
{% endif %}
{%- for document in documents or [] %}{{ document.title }}{{ document.text | trim }}{% endfor %}
{%- for message in messages %}
  {%- set content = message.content %}
  {%- if message.role == 'assistant' %}
    {%- set reasoning = message.reasoning_content %}
    {%- if '</think>' in content %}
      {%- set reasoning = content.split('</think>')[0].split('<think>')[-1] %}
      {%- set content = content.split('</think>')[-1] %}
    {%- endif %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if reasoning and loop.last %}<think>{{ reasoning }}</think>{% endif %}
    {{- content }}
    {%- if 'tool_calls' in message %}
      {%- for call in message.tool_calls %}
        {{- '<tool_call>' ~ call.function.name }}
        {%- for key, value in call.function.arguments | items %}{{ '<' ~ key ~ '>' ~ value }}{% endfor %}
        {{- '</tool_call>' }}
      {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\\n' }}
  {%- elif message.role == 'tool' %}
    {{- '<|im_start|>user\\n<tool_response>' }}{{ content }}{{ '</tool_response><|im_end|>\\n' }}
  {%- else %}
    {{- '<|im_start|>' + message.role + '\\n' + content.replace('/no_think', '') + '<|im_end|>\\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' ~ (note or '') }}{% endif %}"""

INSTRUCT = """
{{- bos_token }}
{%- if tools %}[TOOLS]{{ tools | tojson(indent=1) }}{% endif %}
{%- for message in messages %}
  {%- if message.role == 'assistant' %}
    {{- message.content | trim }}
    {%- if message.tool_calls %}[CALLS]{{ message.tool_calls | map(attribute='function') | list | tojson }}{% endif %}
    {{- eos_token }}
  {%- elif message.role == 'system' %}{{ message.content }}
  {%- else %}[INST]{{ message.content | trim }}[/INST]
  {%- endif %}
{%- endfor %}
{{- note | default('') | upper }}"""

ROLES = """
{%- if tools %}<｜tools｜>{{ tools | tojson }}<｜end｜>{% endif %}
{%- for message in messages %}
  {%- set content = message.content.split('</plan>')[-1] if message.role == 'assistant' else message.content %}
  {{- '<｜' + message.role + '｜>' }}{{ content }}
  {%- for call in message.tool_calls %}<｜run｜>{{ call.function | tojson }}{% endfor %}<｜end｜>
{%- endfor %}
{%- if add_generation_prompt %}<｜assistant｜>{{ note }}{% endif %}"""


class Design(NamedTuple):
    turn_markers: tuple[str, ...]
    of_answers: tuple[str, ...]  # reasoning and tool-call tokens


DESIGNS = {
    "byte_level": Design(
        ("<|im_start|>", "<|im_end|>", "<|endoftext|>", "<tool_response>", "</tool_response>"),
        ("<think>", "</think>", "<tool_call>", "</tool_call>"),
    ),
    "byte_fallback": Design(("<s>", "</s>", "[INST]", "[/INST]", "[TOOLS]"), ("[CALLS]",)),
    "added_tokens": Design(
        ("<｜end｜>", "<｜system｜>", "<｜user｜>", "<｜assistant｜>", "<｜tool｜>", "<｜tools｜>"),
        ("<｜run｜>", "<plan>", "</plan>"),
    ),
}


def _trained(pre_tokenizer, alphabet):
    """The vocabulary and merges that make each of the corpus's words one token."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    backend.train_from_iterator(
        [CORPUS], tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    )
    model = json.loads(backend.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def byte_level_backend():
    split = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(*_trained(split, pre_tokenizers.ByteLevel.alphabet())))
    backend.pre_tokenizer, backend.decoder = split, decoders.ByteLevel()
    return backend


def _byte_level():
    """As Qwen's: the tokens of reasoning and tools are added, but not special."""
    backend, design = byte_level_backend(), DESIGNS["byte_level"]
    backend.add_special_tokens(list(design.turn_markers[:3]))
    backend.add_tokens([*design.turn_markers[3:], *design.of_answers, "<ø>"])
    return backend, {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "chat_template": CHATML}


def _byte_fallback():
    """As Llama 2's older files: a text gains a leading space, and rare characters are spelled in bytes."""
    pieces, merges = _trained(pre_tokenizers.Metaspace(), [])
    symbols = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    model = tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, merges, unk_token="<unk>", byte_fallback=True)
    backend, design = tokenizers.Tokenizer(model), DESIGNS["byte_fallback"]
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(["<unk>", *design.turn_markers, *design.of_answers])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend, {"tokenizer_class": "LlamaTokenizer", "legacy": False, "chat_template": INSTRUCT}


def _added_tokens():
    """Its control tokens stand only in the config. As in DeepSeek's, the roles' are not special, and its template
    puts them together from the role."""
    backend, design = byte_level_backend(), DESIGNS["added_tokens"]
    tokens = [AddedToken(each, special="plan" in each or "end" in each) for each in sum(design, ())]
    listed = {backend.get_vocab_size() + place: token.__getstate__() for place, token in enumerate(tokens)}
    return backend, {"eos_token": "<｜end｜>", "added_tokens_decoder": listed, "chat_template": ROLES}


def save_design(name, folder, **settings):
    backend, config = {"byte_level": _byte_level, "byte_fallback": _byte_fallback, "added_tokens": _added_tokens}[
        name
    ]()
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"} | config | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def their_tokenizer(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


def their_chat(folder, messages, **arguments):
    arguments.setdefault("add_generation_prompt", not arguments.get("continue_final_message"))
    return their_tokenizer(folder).apply_chat_template(messages, **arguments)["input_ids"]


def random_text(rng: random.Random, count=6):
    pieces = [*CORPUS.split(), " ", " ", "  ", "\n", "똠", "🦀", "日本", "é", "\ufffd", "wor", "ld", "<", ">", "["]
    return "".join(rng.choices(pieces, k=rng.randint(1, count)))


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(arguments, name="tide"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
