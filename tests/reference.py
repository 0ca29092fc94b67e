"""`python -m tests.reference` writes the API reference from the docstrings, which are in Google's style.

It writes all of docs/reference/api/, and the index that ends docs/reference/api.md.
"""

import functools
import inspect
import re
import textwrap
from typing import NamedTuple

from docstring_parser.google import GoogleParser, Section, SectionType

import jaxinfer as ji
import jaxinfer.evaluation
from tests.doc_examples import ROOT, read

INTRODUCTION, INDEX = "docs/reference/api.md", "## Index\n"


class Topic(NamedTuple):
    title: str
    guides: str  # the pages of docs/guides that explain it
    names: str  # in the order of the page. A class brings its methods


TOPICS = {
    "llm": Topic("The engine", "generating chat tools engine", "LLM Completion Likelihood Stats AsyncLLM"),
    "sampling": Topic("Sampling", "sampling", "SamplingParams pack_sampling PackedSampling LogitsProcessor"),
    "models": Topic(
        "Models and weights",
        "quantization training",
        "load Model random_model quantize save state_dict replace_weights",
    ),
    "tokenizer": Topic("Text and tokens", "chat", "load_tokenizer Tokenizer"),
    "generate": Topic(
        "Generating as a pure function",
        "generating training",
        "generate GenerateOutput start_generation generation_step Generation select_kernels",
    ),
    "scoring": Topic(
        "Scoring and looking inside",
        "training inspection",
        "forward token_logprobs stack_completions Rollouts hidden_states attention_probs expert_choices",
    ),
    "lora": Topic("LoRA adapters", "lora", "init_lora Adapter with_adapter merge_adapter load_adapter save_adapter"),
    "cache": Topic(
        "Stepping a cache by hand",
        "generating",
        "init_cache Cache prefill decode_step StepOutput release_sequences plan_blocks BlockPlan check_cache",
    ),
    "speculation": Topic(
        "Speculative decoding",
        "speculation",
        "Drafter DraftContext training.train_head training.attach_head training.head_logits training.save_head "
        "training.load_head",
    ),
    "parallelism": Topic(
        "Several devices", "parallelism", "make_mesh reshard plan_placement Placement dispatch combine Dispatched"
    ),
    "serving": Topic("Serving and evaluation", "serving evaluation", "serve.Server evaluation.JaxinferLM"),
    "viz": Topic(
        "Pictures", "notebooks", "viz.plot_pages viz.plot_pool_use viz.plot_experts viz.plot_acceptance viz.show_drafts"
    ),
    "errors": Topic("Errors and statuses", "troubleshooting", "RequestError CheckpointError EngineClosed Status"),
}
HOMES = {name: page for page, topic in TOPICS.items() for name in topic.names.split()}
LISTS, TEXTS = ("Args", "Attributes", "Raises"), ("Returns", "Example")
_PARSER = GoogleParser(
    [Section(title, title, SectionType.MULTIPLE if title in LISTS else SectionType.SINGULAR) for title in LISTS + TEXTS]
)


def find(name):
    return functools.reduce(getattr, name.split("."), ji)


def members(name):
    """A class's own public methods and properties. Flax adds `replace`, and lm-eval defines those of its models."""
    if not inspect.isclass(kind := find(name)) or kind is jaxinfer.evaluation.JaxinferLM:
        return {}
    own = {key: each for key, each in vars(kind).items() if not key.startswith("_") and key != "replace"}
    return {
        f"{name}.{key}": each
        for key, each in own.items()
        if inspect.isfunction(each) or isinstance(each, property | functools.cached_property)
    }


def with_methods(name):
    return [name, *(key for key, each in members(name).items() if inspect.isfunction(each))]


def entries_of(topic):
    return [each for name in topic.names.split() for each in with_methods(name)]


def docstring(name):
    return _PARSER.parse(find(name).__doc__)


def section(name, title):
    """Its entries, as pairs of a label (none in a section of text) and a description. Properties are attributes."""
    entries = [("".join(each.args[1:]), each.description) for each in docstring(name).meta if each.args[0] == title]
    for key, each in members(name).items() if title == "Attributes" else ():
        if not inspect.isfunction(each):
            entries.append((key.rpartition(".")[2], inspect.cleandoc(each.__doc__ or "")))
    return entries


def parameters(name):
    every = inspect.signature(find(name)).parameters.values()
    return [each.replace(annotation=each.empty) for each in every if each.name != "self"]


def signature(name):
    """As it is called, with no annotations."""
    owner, _, method = name.rpartition(".")
    start = f"ji.{name}" if name in HOMES else f"{owner.rpartition('.')[2]}.{method}"
    start = "async " * inspect.iscoroutinefunction(find(name)) + start
    inside = str(inspect.Signature(parameters(name)))[1:-1].replace("'", '"')
    if len(line := f"{start}({inside})") <= 88:
        return line
    return f"{start}(\n" + "".join(f"    {each},\n" for each in re.split(r", (?![^()]*\))", inside)) + ")"


def link(name, folder=""):
    home = HOMES.get(name) or HOMES[name.rpartition(".")[0]]
    return f"{folder}{home}.md#{name.replace('.', '').lower()}"


def linked(text, own):
    """With a link for each `ji.function`, `Class` and `Class.method` that has an entry."""
    others = {each for name in HOMES for each in with_methods(name)} - {own, own.rpartition(".")[0]}
    return re.sub(
        r"`(?:ji\.|(?=[A-Z]))([\w.]+)`", lambda m: f"[{m[0]}]({link(m[1])})" if m[1] in others else m[0], text
    )


def bullet(label, description):
    names = ", ".join(f"`{each}`" for each in label.split(", "))
    return f"- {names}: " + textwrap.indent(re.sub(r"\n+", "\n", description), "  ").lstrip()


def entry(name):
    prose = [docstring(name).description.strip()]
    for title in ("Args", "Attributes", "Returns", "Raises"):
        if entries := section(name, title):
            body = "\n".join(bullet(*each) for each in entries) if title in LISTS else entries[0][1]
            prose += [f"**{title.replace('Args', 'Arguments')}**", body]
    is_called = not inspect.isclass(find(name)) or section(name, "Args")  # the other classes are returned or subclassed
    parts = [f"## {name}", *([f"```py\n{signature(name)}\n```"] if is_called else []), linked("\n\n".join(prose), name)]
    return "\n\n".join(parts + [f"**Example**\n\n```pycon\n{code}\n```" for _, code in section(name, "Example")])


def topic_page(topic):
    guides = ", ".join(f"[{guide}](../../guides/{guide}.md)" for guide in topic.guides.split())
    parts = [
        f"# {topic.title}",
        "<!-- Written from the docstrings by `python -m tests.reference`. Edit those, and not this page. -->",
        "This page is part of the [API reference](../api.md), which defines the names that the examples take as given."
        f"\nRelated guides: {guides}.",
        *map(entry, entries_of(topic)),
    ]
    return "\n\n".join(parts) + "\n"


def index():
    parts = ["<!-- From here on, `python -m tests.reference` writes this page. -->"]
    for topic in TOPICS.values():
        names = entries_of(topic)
        rows = (f"| [`{name}`]({link(name, 'api/')}) | {docstring(name).short_description} |" for name in names)
        parts += [f"### {topic.title}", "\n".join(["| Name | Summary |", "|---|---|", *rows])]
    return "\n\n".join(parts) + "\n"


def pages():
    """The text of each, by its path."""
    introduction = read(INTRODUCTION).partition(INDEX)[0]
    topics = {f"docs/reference/api/{page}.md": topic_page(topic) for page, topic in TOPICS.items()}
    return {INTRODUCTION: f"{introduction}{INDEX}\n{index()}", **topics}


if __name__ == "__main__":
    for path, text in pages().items():
        (ROOT / path).write_text(text, encoding="utf-8", newline="\n")
