"""Passes each limit a thousand times over, under a cap on memory, and prints what came of each try as a JSON line."""

import contextlib
import functools
import io
import itertools
import json
import resource
import shutil
import string
import sys
from pathlib import Path

import jax
import numpy as np
import psutil
import tokenizers

import jaxinfer as ji
from jaxinfer import cli, training
from jaxinfer.cli.prompt_files import Format, read_prompts
from tests.checkpoint_files import edit_json
from tests.tiny import CONFIGS

FACTOR = 1000
LETTERS = string.ascii_letters + string.digits
CAP = 3 * 10**9  # of address space, beyond what the imports and a tiny model take

# By the name of a constant in jaxinfer/core/limits.py: functions of a size, which each pass that limit by that size.
TRIES = {}


def tries(limit, **functions):
    TRIES.setdefault(limit, {}).update(functions)


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def chat(content="a", **arguments):
    return llm.chat([{"role": "user", "content": content}], chat_template_kwargs=arguments)


def generate(tokens=((1,),), **options):
    return ji.generate(llm.model, tokens, None, jax.random.key(0), **options)


def as_a_table(tokenizer=None, **structure):
    return ji.pack_sampling(ji.SamplingParams(structured_outputs=structure), tokenizer=tokenizer or llm.tokenizer)


def with_every_piece_of(text):
    pieces = {text[start:end] for end in range(len(text) + 1) for start in range(end)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    return ji.Tokenizer(backend, {}, None)


def template(source):
    return lambda size: chat(chat_template=source.replace("SIZE", str(size)))


def config(name, key):
    return lambda size: ji.random_model(CONFIGS[name] | {"layer_types": None, key: size})


def command(*arguments):
    with contextlib.redirect_stderr(io.StringIO()):
        cli.app(list(map(str, arguments)), standalone_mode=False)


def with_file(name, write, read=ji.LLM):
    def attempt(size):
        with (shutil.copytree(folder, copy := folder.with_name("copy")) / name).open("w") as file:
            write(file, size)
        try:
            read(copy)
        finally:
            shutil.rmtree(copy)

    return attempt


def prompts_of(copy):
    return read_prompts(str(copy / "prompts.jsonl"), Format.AUTO)


def many(item, size):
    """So many references to one item, in no memory."""
    return np.broadcast_to(np.array(item), (size, *np.shape(item)))


tries(
    "MAX_INTEGER",
    max_tokens=lambda size: ji.SamplingParams(max_tokens=size),
    num_pages=lambda size: ji.LLM(llm.model, num_pages=size),
    vocab_size=config("llama", "vocab_size"),
)
tries(
    "MAX_TOKENS",
    max_new_tokens=lambda size: generate(max_new_tokens=size),
    columns=lambda size: generate(many(1, size)[None]),
    prompt=lambda size: llm.generate(many(1, size)),
    ranges=lambda size: generate([range(size // FACTOR * 50)]),
    stops=lambda size: ji.pack_sampling(ji.SamplingParams(stop_token_ids=range(2**16)), batch=size // 2**16),
    endless_prompt=lambda size: llm.generate([itertools.repeat(1)]),
    ids=lambda size: llm.tokenizer.decode(many(1, size)),
    capacity=lambda size: ji.dispatch(np.ones((1, 1)), [[0]], num_experts=1, max_dispatch_tokens_per_rank=size),
    bench_steps=lambda size: command("bench", "--model", folder, "--steps", size),
)
tries(
    "MAX_ROWS",
    max_num_seqs=lambda size: ji.LLM(llm.model, max_num_seqs=size),
    num_seqs=lambda size: ji.init_cache(llm.model, num_seqs=size, max_model_len=8),
    batch=lambda size: ji.pack_sampling(ji.SamplingParams(), batch=size),
    rows=lambda size: ji.token_logprobs(llm.model, many([1], size)),
    rows_times_n=lambda size: generate(many([1], size // 2**16), sampling=ji.SamplingParams(n=2**16)),
    warm_up=lambda size: llm.warm_up(range(1, size)),
)
tries("MAX_PAGE_SIZE", page_size=lambda size: ji.LLM(llm.model, page_size=size, dcp_interleave=7))
tries("MAX_MESH_AXIS", plan=lambda size: ji.plan_placement("Qwen3.5-4B", tp=size))
tries(
    "MAX_VIRTUAL_DEVICES",
    mesh=lambda size: command("generate", "a", "--tp", size // FACTOR, "--dcp", FACTOR, "--virtual-devices"),
)
tries("MAX_RANK", rank=lambda size: ji.init_lora(llm.model, rank=size))
tries("MAX_EPOCHS", epochs=lambda size: training.train_head(llm.model, texts=["abc"], epochs=size))
tries("MAX_SAMPLES", n=lambda size: llm.generate("a", ji.SamplingParams(n=size)))
tries(
    "MAX_REQUESTS",
    prompts=lambda size: llm.generate(many([1], size)),
    endless_prompts=lambda size: llm.generate(itertools.repeat("a")),
    samples=lambda size: llm.generate([[1]] * (size // 2**16), ji.SamplingParams(n=2**16)),
    pairs=lambda size: llm.loglikelihood("a", itertools.repeat("b", size)),
)
tries(
    "MAX_CALL_TOKENS",
    copies=lambda size: long_llm.generate([[1] * (size // 2**16 // 61)] * 61, ji.SamplingParams(n=2**16)),
    lists=lambda size: generate([[1] * 10**6] * (size // 10**6)),
    array=lambda size: generate(np.broadcast_to(1, (10**6, size // 10**6))),
    prompts=lambda size: long_llm.generate([[1] * 10**6] * (size // 10**6)),
)
tries("MAX_CALL_CHARACTERS", prompts=lambda size: long_llm.generate(["a" * 10**7] * (size // 10**7)))
tries("MAX_STOP_STRINGS", stop=lambda size: ji.SamplingParams(stop=["a"] * size))
tries("MAX_STOP_LENGTH", stop=lambda size: ji.SamplingParams(stop="a" * size))
tries("MAX_STOP_TOKENS", stop_token_ids=lambda size: ji.SamplingParams(stop_token_ids=range(size)))
tries(
    "MAX_CHARACTERS",
    parts=lambda size: chat(["a" * (size // FACTOR)] * FACTOR),
    repeated=template("{{ 'a' * SIZE }}"),
    padded=template("{{ 'a'.ljust(SIZE) }}"),
    centred=template("{{ 'a' | center(SIZE) }}"),
    formatted=template("{{ '%SIZEd' % 1 }}"),
    formatted_by_method=template("{{ '{:>SIZE}'.format(1) }}"),
    replaced=template("{{ ('a' * 1000000).replace('a', 'b' * (SIZE // 1000000)) }}"),
    joined=template("{{ range(100000) | join('a' * (SIZE // 100000)) }}"),
    written=template("{% for _ in range(100000) %}{{ 'a' * (SIZE // 100000) }}{% endfor %}"),
    added=template("{% set ns = namespace(a='a') %}{% for _ in range(99) %}{% set ns.a = ns.a + ns.a %}{% endfor %}"),
    doubled=template("{% set ns = namespace(a='a') %}{% for _ in range(99) %}{% set ns.a = ns.a ~ ns.a %}{% endfor %}"),
    listed=template("{% set a = 'a' * 9999 %}" + "{% set a = [a, a] %}" * 40 + "{{ a }}"),
    power=template("{{ 9 ** SIZE }}"),
)
tries(
    "MAX_VALUES",
    tools=lambda size: chat(tools=[[{}] * 10**5] * (size // 10**5)),
    endless_tools=lambda size: chat(tools=itertools.repeat({})),
    messages=lambda size: llm.tokenizer.encode_chat(range(size)),
)
tries(
    "MAX_DEPTH",
    tools=lambda size: chat(tools=nested(size)),
    content=lambda size: chat(nested(size)),
    arguments=lambda size: llm.chat([{"role": "assistant", "tool_calls": [{"arguments": "[" * size}]}]),
    tokens=lambda size: generate(nested(size)),
    stop=lambda size: ji.SamplingParams(stop=nested(size)),
    config=lambda size: ji.random_model(CONFIGS["llama"] | {"a": nested(size)}),
    config_file=with_file("config.json", lambda file, size: file.write('{"a":' * size)),
    prompts_file=with_file("prompts.jsonl", lambda file, size: file.write('{"a":' * size), prompts_of),
)
tries("MAX_LISTED_TOKENS", allowed=lambda size: ji.SamplingParams(allowed_token_ids=range(size)))
tries("MAX_BAD_WORDS", words=lambda size: ji.SamplingParams(bad_words=itertools.repeat("a")))
tries("MAX_BAD_WORD_TOKENS", word=lambda _: llm.generate("a", ji.SamplingParams(bad_words="a" * 4000)))
tries(
    "MAX_GRAMMAR_LENGTH",
    regex=lambda size: as_a_table(regex="a" * size),
    choice=lambda size: as_a_table(choice=itertools.repeat("a")),
    schema=lambda size: as_a_table(json=functools.reduce(lambda part, _: {"anyOf": [part, part]}, range(40), {})),
)
tries("MAX_GRAMMAR_SECONDS", regex=lambda _: as_a_table(regex="[ab]*a[ab]{40}"))
tries("MAX_TABLE_STATES", regex=lambda _: as_a_table(regex="a{5000}"))
tries(
    "MAX_TABLE_CLASSES", regex=lambda _: as_a_table(regex=f"{LETTERS * 9}", tokenizer=with_every_piece_of(LETTERS * 2))
)
tries("MAX_TEMPLATE_LENGTH", template=lambda size: chat(chat_template="{" * size))
tries(
    "MAX_TEMPLATE_SECONDS",
    loops=template("{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}"),
    calls=template("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}"),
)
tries("MAX_FILE_BYTES", tokenizer=with_file("tokenizer.json", lambda file, size: file.truncate(size)))
tries("MAX_PROMPTS_FILE_BYTES", file=with_file("prompts.jsonl", lambda file, size: file.truncate(size), prompts_of))
tries("MAX_LAYERS", layers=config("llama", "num_hidden_layers"), interval=config("qwen3_5", "full_attention_interval"))
tries("MAX_EXPERTS", experts=config("qwen3_moe", "num_experts"))
tries("MAX_HEADS", heads=config("llama", "num_attention_heads"), head_dim=config("llama", "head_dim"))

# These limits follow from the model and the device.
OTHERS = {
    "a long prompt": lambda: llm.generate("a" * 30_000_000),
    "a long message": lambda: chat("a" * 30_000_000),
    "a long context": lambda: llm.loglikelihood("a" * 30_000_000, "b"),
    "a long continuation": lambda: llm.loglikelihood([1], "b" * 30_000_000),
    "a long prompt for the command": with_file(
        "prompts.txt",
        lambda file, _: file.write("a" * 30_000_000),
        lambda copy: command("generate", "--model", copy, "--prompts", copy / "prompts.txt"),
    ),
    "a large output": lambda: generate([[1]] * 1000, max_new_tokens=10**7, sampling=ji.SamplingParams(logprobs=200)),
    "many logits": lambda: ji.forward(long_llm.model, np.broadcast_to(np.int8(1), (200, 2**20))),
    "a long line": with_file("prompts.jsonl", lambda file, _: file.write("[[]," * 20_000_000), prompts_of),
    "a large cache": lambda: ji.LLM(llm.model, num_pages=10**12),
    "a large model": lambda: config("llama", "hidden_size")(10**12),
    "a long name": lambda: ji.load("a" * 10**7),
    "a long value": lambda: ji.SamplingParams(top_p="a" * 10**7),
    "a long list of values": lambda: ji.LLM(llm.model, dtype=[1] * 10**6),
}


def report(name, attempt, *arguments):
    try:
        attempt(*arguments)
        kind, message = "no error", ""
    except Exception as error:
        kind, message = "ValueError" if isinstance(error, ValueError) else type(error).__name__, str(error)
    print(json.dumps({"name": name, "kind": kind, "message": message[:2000]}), flush=True)


if __name__ == "__main__":
    from jaxinfer.core import limits

    folder = Path(sys.argv[1])
    llm = ji.LLM(folder, max_model_len=256)
    edit_json(folder / "config.json", max_position_embeddings=2**20)
    long_llm = ji.LLM(folder, max_model_len=2**20, max_num_seqs=1)
    edit_json(folder / "config.json", max_position_embeddings=512)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + CAP,) * 2)
    for limit, attempts in TRIES.items():
        for name, attempt in attempts.items():
            report(f"{limit}: {name}", attempt, FACTOR * getattr(limits, limit))
    for name, attempt in OTHERS.items():
        report(name, attempt, *[0] * name.endswith(("command", "line")))
