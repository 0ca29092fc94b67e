"""The examples run."""

import re
from pathlib import Path

import jax
import pytest

import jaxinfer as ji
from tests.tiny_tokenizer import save_tokenizer

ROOT = Path(__file__).parent.parent


def test_readme(smollm, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    exec("\n".join(blocks), {})
    assert capsys.readouterr().out.startswith("The capital of France is Paris.\n[[")


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*$", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text(encoding="utf-8")


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_dispatch_example(capsys):
    page = (ROOT / "docs" / "parallelism.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1], {"jax": jax, "ji": ji})
    assert capsys.readouterr().out == "[[4.0], [2.0]]\n"


@pytest.mark.parametrize("page", ["engine.md", "speculation.md"])
def test_pages(page, hybrid, tmp_path, monkeypatch):
    """On a tiny model, which a page takes as given."""
    monkeypatch.chdir(tmp_path)
    tokenizer = ji.load_tokenizer(save_tokenizer(tmp_path))
    given = {"jax": jax, "ji": ji, "model": hybrid, "tokenizer": tokenizer}
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)
    exec("\n".join(blocks), given)
    assert given["llm"].stats().num_generated_tokens > 0
