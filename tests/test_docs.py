"""The examples run, and the links lead somewhere."""

import gc
import re
import shlex
import shutil

import jax
import pytest
import typer.main

import jaxinfer as ji
from jaxinfer import cli
from jaxinfer.models import families
from tests import tiny
from tests.conftest import downloaded
from tests.doc_examples import PAGES, ROOT, blocks, examples, read
from tests.tiny_tokenizer import save_tokenizer

TINY = {"HuggingFaceTB/SmolLM2-135M-Instruct": "qwen2", "ibm-granite/granite-3.1-1b-a400m-instruct": "granitemoe"}
WITH_CODE = [page for page in PAGES if examples(page)]


def test_ci_runs_the_readmes_test_command():
    (command,) = (block for block in blocks("README.md", "sh") if "pytest" in block)
    assert command.strip() in read(".ci/run")


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_CODE)
def test_examples_run_on_a_tiny_model(page, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(code for code, _ in examples(page))
    for name in filter(lambda name: name in code, TINY):
        code = code.replace(name, str(save_tokenizer(shutil.copytree(checkpoint(TINY[name]), tmp_path / TINY[name]))))
    exec(code, names := {"__name__": "__main__"})
    assert names["ji"] is ji


@pytest.fixture
def names():
    """Freed after each page, with its programs. Kept, those of all the pages take over 18 GB."""
    yield (names := {"__name__": "__main__"})
    names.clear()
    jax.clear_caches()
    gc.collect()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", WITH_CODE)
def test_examples_print_what_the_page_shows(page, names, tmp_path, monkeypatch, capsys):
    """On the real weights."""
    monkeypatch.chdir(tmp_path)
    for code, printed in examples(page):
        list(map(downloaded, filter(lambda name: name in code, TINY)))
        capsys.readouterr()
        exec(code, names)
        assert not printed or capsys.readouterr().out.strip() == printed.strip()


@pytest.mark.parametrize("page", PAGES)
def test_examples_that_are_left_to_another_file_are_read_there(page):
    assert [file for file in re.findall(r"<!-- run by (\S+) -->", read(page)) if page not in read(file)] == []


@pytest.mark.parametrize("page", PAGES)
def test_commands_have_the_options_that_the_page_gives_them(page):
    commands = typer.main.get_command(cli.app).commands
    for line in re.findall(r"(?:^|&& |\| |bin/)jaxinfer ([^|>\n]*)", "".join(blocks(page, "sh")), re.MULTILINE):
        name, *options = shlex.split(line, comments=True)
        assert commands[name].make_context(name, options).params is not None


@pytest.mark.filterwarnings("error:The config has")
@pytest.mark.parametrize(("name", "changes"), [("seed_oss", {}), ("starcoder2", {"sliding_window": 5})])
def test_adding_a_family(tmp_path, monkeypatch, name, changes):
    monkeypatch.setitem(tiny.CONFIGS, name, tiny.CONFIGS["qwen2"] | {"model_type": name} | changes)
    for each in ("seed_oss", "starcoder2"):
        assert each not in families.FAMILIES
        monkeypatch.setitem(families.FAMILIES, each, None)  # so that the examples' entries are taken out again
    exec("\n".join(blocks("docs/internals/adding_a_family.md")), {})
    tiny.save_checkpoint(name, tmp_path)
    tokens, model = tiny.random_tokens(1, 9), ji.load(tmp_path, dtype="float32")
    ji.save(model, tmp_path / "saved")
    for folder in (tmp_path, tmp_path / "saved"):
        tiny.assert_close(ji.forward(model, tokens), tiny.Reference(folder).logits(tokens))
    output = ji.generate(model, tokens, None, jax.random.key(0), max_new_tokens=8)
    assert output.tokens[0].tolist() == tiny.Reference(tmp_path).greedy(tokens[0], 8)


@pytest.mark.parametrize("page", [*PAGES, *sorted(f"notebooks/{path.name}" for path in ROOT.glob("notebooks/*.ipynb"))])
def test_links(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", read(page)):
        target = (ROOT / page).parent / file if file else ROOT / page
        headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"
