"""The examples run, and the links lead somewhere."""

import re
import shlex
import subprocess
import sys

import jax
import pytest

import jaxinfer as ji
from jaxinfer.models import families
from tests import tiny
from tests.doc_examples import PAGES, ROOT, adapted, blocks, read
from tests.tiny_tokenizer import save_tokenizer

TAKE_A_MODEL_AS_GIVEN = [
    "docs/guides/sampling.md",
    "docs/guides/engine.md",
    "docs/guides/evaluation.md",
    "docs/guides/inspection.md",
    "docs/guides/lora.md",
    "docs/guides/notebooks.md",
    "docs/guides/quantization.md",
    "docs/guides/serving.md",
    "docs/guides/speculation.md",
    "docs/guides/chat.md",
    "docs/guides/tools.md",
    "docs/guides/training.md",
]


def test_every_page_with_code_is_run_here():
    others = ["README.md", "docs/internals/adding_a_family.md", "docs/guides/parallelism.md"]
    assert {page for page in PAGES if blocks(page)} == {*TAKE_A_MODEL_AS_GIVEN, *others}


@pytest.mark.slow
def test_readme(smollm, capsys):
    exec("\n".join(blocks("README.md")), {})
    assert capsys.readouterr().out.startswith("The capital of France is Paris.\n[[")


def test_ci_runs_the_readmes_test_command():
    (command,) = (block for block in blocks("README.md", "sh") if "pytest" in block)
    assert command.strip() in read(".ci/run")


@pytest.mark.parametrize("page", TAKE_A_MODEL_AS_GIVEN)
def test_pages(page, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = ji.load(checkpoint("qwen2"), dtype="float32"), ji.load_tokenizer(save_tokenizer(tmp_path))
    given = {"jax": jax, "ji": ji, "model": model, "tokenizer": tokenizer}
    exec("\n".join(blocks(page)), given)
    assert given["llm"].stats().num_generated_tokens > 0


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_parallelism(checkpoint, capsys):
    mesh, exchange, _, _ = blocks("docs/guides/parallelism.md")  # tests/parallel/test_hosts.py runs the last two
    names = {}
    exec(adapted(mesh, {"ibm-granite/granite-3.1-1b-a400m-instruct": str(checkpoint("granitemoe"))}) + exchange, names)
    assert names["llm"].model.mesh.size == 4 and capsys.readouterr().out.endswith("[[4.0], [2.0]]\n")

    command, _ = blocks("docs/guides/parallelism.md", "sh")
    report = subprocess.check_output([sys.executable, "-m", *shlex.split(command)], encoding="utf-8")
    assert f"{ji.plan_placement('Qwen3.5-397B-A17B', ep=8, tp=2, dcp=2).max_tokens:,}" in report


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
    for file, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", read(page)):
        target = (ROOT / page).parent / file if file else ROOT / page
        headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
