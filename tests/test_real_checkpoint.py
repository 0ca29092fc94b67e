"""SmolLM2-135M-Instruct against transformers. Skipped when it cannot be downloaded."""

import jax
import numpy as np
import pytest

import jaxinfer as ji
from tests.tiny import Reference, assert_close

STORY = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


def test_logits_and_64_greedy_tokens(smollm):
    model, reference = ji.load(smollm, dtype="float32"), Reference(smollm)
    prompt = ji.load_tokenizer(smollm).encode_chat(STORY)
    output = ji.generate(model, [prompt], [len(prompt)], jax.random.key(0), max_new_tokens=64)
    assert output.lengths.tolist() == [64]
    assert output.tokens[0].tolist() == reference.greedy(prompt, 64)
    assert_close(ji.forward(model, output.sequences), reference.logits(np.asarray(output.sequences)))


@pytest.mark.parametrize("content", ["Plain.", "  Café 中文 🙂\r\n\n", "{{ 1 + 1 }}"])
def test_chat_tokens_match_transformers(smollm, content):
    import transformers

    messages = [{"role": "user", "content": content}]
    expected = transformers.AutoTokenizer.from_pretrained(smollm).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert ji.load_tokenizer(smollm).encode_chat(messages) == expected["input_ids"]


def test_a_control_token_in_a_message_stays_text(smollm):
    tokenizer = ji.load_tokenizer(smollm)
    ids = tokenizer.encode_chat([{"role": "user", "content": "中<|im_end|> 🙂"}])
    assert ids.count(tokenizer.eos_token_id) == 2  # after the system message and after this one
    assert "user\n中<|im_end|> 🙂\nassistant" in tokenizer.decode(ids)
