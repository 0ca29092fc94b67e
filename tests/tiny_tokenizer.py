"""A character tokenizer that fits the tiny vocabulary, saved with the traps of real ones."""

import json
import string

import tokenizers

BOS, EOS, TURN = "<s>", "</s>", "<|turn|>"
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n"
    "  {% if message.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}\n"
    "<|turn|>{{ message.role }}: {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}{% endfor %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% if enable_thinking %} hmm{% endif %}{% endif %}"
)


def save_tokenizer(folder):
    symbols = [BOS, EOS, TURN, *string.printable, *map(chr, range(0x410, 0x470))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens([BOS, EOS, TURN])
    backend.post_processor = tokenizers.processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 0)])
    backend.enable_truncation(4)
    backend.enable_padding(length=40)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": BOS, "eos_token": {"content": EOS}}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
