"""The docstrings of the public API are complete, their examples run, and the reference is made of them."""

import dataclasses
import doctest
import enum
import inspect
import re
import shutil

import pytest

import jaxinfer as ji
from tests import reference
from tests.conftest import SMOLLM, downloaded
from tests.doc_examples import ROOT, blocks, read
from tests.reference import HOMES, TOPICS, entries_of, find, section
from tests.test_docs import TINY
from tests.tiny_tokenizer import save_tokenizer

ENTRIES = [name for topic in TOPICS.values() for name in entries_of(topic)]
CLASSES = [name for name in HOMES if inspect.isclass(find(name))]
CALLS = [name for name in ENTRIES if name not in CLASSES or section(name, "Args")]


def labels(name, title):
    return [each.lstrip("*") for label, text in section(name, title) if text for each in label.split(", ")]


def example(name):
    return "".join(code for _, code in section(name, "Example"))


def test_the_pages_are_current():
    pages = reference.pages()
    assert [path for path, text in pages.items() if read(path) != text] == [], "Run: python -m tests.reference"
    assert {path.stem for path in ROOT.glob("docs/reference/api/*.md")} == set(TOPICS)


def test_every_public_name_has_an_entry():
    modules = ("serve", "training", "viz", "evaluation")
    public = [*ji.__all__, *(f"{module}.{name}" for module in modules for name in find(module).__all__)]
    assert sorted(name for topic in TOPICS.values() for name in topic.names.split()) == sorted(public)


@pytest.mark.parametrize("name", ENTRIES)
def test_a_docstring_opens_with_a_line_that_can_stand_in_the_index(name):
    assert re.match(r"[^\n|]+\.(\n\n|$)", find(name).__doc__)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_explains_each_argument_and_has_an_example(name):
    assert sorted(labels(name, "Args")) == sorted(each.name for each in reference.parameters(name))
    owner, _, last = name.rpartition(".")
    is_for_subclasses = owner in ("Drafter", "DraftContext", "LogitsProcessor")  # the class's example has it
    assert last.lower() in example(owner if is_for_subclasses else name).lower()


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_explains_each_attribute(name):
    kind = find(name)
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    fields += list(kind.__members__) if issubclass(kind, enum.Enum) else []
    fields += [key.rpartition(".")[2] for key in reference.members(name) if key not in ENTRIES]
    explained = {*labels(name, "Attributes"), *labels(name, "Args")}
    assert [each for each in fields if not each.startswith("_") and each not in explained] == []


@pytest.fixture(scope="module", params=["tiny", "real"])
def given(request, checkpoint, tmp_path_factory):
    """The names that the reference's introduction defines, and a function that swaps the Hub ids of some code.

    The model with experts is always the tiny one.
    """
    folders = {
        name: save_tokenizer(shutil.copytree(checkpoint(family), tmp_path_factory.mktemp(family), dirs_exist_ok=True))
        for name, family in TINY.items()
    }
    if request.param == "real":
        del folders[downloaded(SMOLLM)]

    def swapped(code):
        for name, folder in folders.items():
            code = code.replace(name, folder.as_posix())
        return code

    exec(swapped(blocks(reference.INTRODUCTION)[0]), names := {"__name__": "__main__"})
    with names["llm"]:
        yield names, swapped


@pytest.mark.slow
@pytest.mark.parametrize("page", TOPICS)
def test_the_examples_print_what_they_show(page, given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (names, swapped), runner, failures = given, doctest.DocTestRunner(verbose=False), []
    for name in entries_of(TOPICS[page]):
        test = doctest.DocTestParser().get_doctest(swapped(example(name)), names, name, None, None)
        runner.run(test, out=failures.append)
    assert not failures, "".join(failures)
