"""Installs jaxinfer as a user does, into fresh environments, and uses it there: outside the checkout, with no torch.

`pytest -m install tests/test_installing.py` runs these. They need a package index, but not the Hub.
The wheel holds the working tree, and the git URL gives the last commit.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.request

import pytest

from tests import tiny
from tests.doc_examples import ROOT
from tests.tiny_tokenizer import save_tokenizer

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

SMALL = ["--max-tokens", "8", "--temperature", "0", "--max-model-len", "64"]
STRUCTURED = """
import sys, jaxinfer as ji
llm = ji.LLM(sys.argv[1], max_model_len=64)
for schema in ({"enum": [7]}, {"type": "integer", "minimum": 7, "maximum": 7}):  # outlines-core's, then llguidance's
    params = ji.SamplingParams(temperature=0, max_tokens=40, structured_outputs={"json": schema})
    print(llm.generate("a", params)[0].text)
"""
VIZ = """
import sys, jaxinfer as ji
plot, llm = ji.viz.plot_pool_use, ji.LLM(sys.argv[1], max_model_len=64)
with llm.record() as history:
    llm.generate("a", ji.SamplingParams(max_tokens=8))
plot(history).savefig("pools.png")
"""


class Environment:
    def __init__(self, folder, requirement, programs):
        self.folder = folder
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables.pop("JAXINFER_API_KEY", None)
        self.variables |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub"), "XLA_FLAGS": ""}
        self.variables |= {"JAX_COMPILATION_CACHE_DIR": str(programs), "JAX_PLATFORMS": "cpu"}
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        self.install(requirement)

    def install(self, requirement):
        self.run("pip", "install", "--quiet", "--no-compile", requirement)
        assert not list(self.folder.glob("venv/lib/*/site-packages/torch"))

    def start(self, program, *arguments):
        command, pipes = [self.folder / "venv/bin" / program, *arguments], subprocess.PIPE
        return subprocess.Popen(command, cwd=self.folder, env=self.variables, stdout=pipes, stderr=pipes, text=True)

    def run(self, *command):
        process = self.start(*command)
        output, errors = process.communicate()
        if process.returncode:
            raise Failed(errors)
        return output


class Failed(Exception):
    """With what the command wrote to standard error."""


def use_the_command(environment, model):
    assert environment.run("jaxinfer", "generate", "Hello", "--model", model, *SMALL).strip()


def use_gguf(environment, model):
    assert environment.run("jaxinfer", "generate", "w1", "--raw", "--model", model.parent / "tiny.gguf", *SMALL).strip()


def use_structured(environment, model):
    assert environment.run("python", "-c", STRUCTURED, model).split() == ["7", "7"]


def use_viz(environment, model):
    environment.run("python", "-c", VIZ, model)
    assert (environment.folder / "pools.png").read_bytes().startswith(b"\x89PNG")


def use_serve(environment, model):
    options = ["--port", "0", "--max-model-len", "64", "--no-warm-up"]
    with environment.start("jaxinfer", "serve", model, *options) as process:
        try:
            said = ""
            while not (found := re.search(r"Serving at (\S+)", said)):
                if not (line := process.stderr.readline()):
                    raise Failed(said)
                said += line
            body = {"model": str(model), "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
            body["structured_outputs"] = {"choice": ["yes", "no"]}  # `serve` includes `structured`
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(f"{found[1]}/chat/completions", json.dumps(body).encode(), headers)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                assert json.load(response)["choices"][0]["message"]["content"] in ("yes", "no")
        finally:
            process.terminate()


def use_eval(environment, model):
    (data := environment.folder / "data.json").write_text(json.dumps([{"question": "1 + 1 =", "answer": 1}]))
    task = {"task": "sums", "output_type": "multiple_choice", "dataset_path": "json", "test_split": "test"}
    task |= {"doc_to_text": "question", "doc_to_choice": ["1", "2"], "doc_to_target": "answer"}
    (environment.folder / "sums.yaml").write_text(
        json.dumps(task | {"dataset_kwargs": {"data_files": {"test": str(data)}}})
    )
    assert "acc_norm" in environment.run(
        "jaxinfer", "eval", "--model_args", f"pretrained={model}", "--tasks", "sums.yaml"
    )


USES = {"gguf": use_gguf, "structured": use_structured, "serve": use_serve, "viz": use_viz, "eval": use_eval}


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    """The folder of a tiny chat model, with a GGUF file beside it."""
    from tests.quantization import gguf_writer

    folder = shutil.copytree(checkpoint("qwen2"), tmp_path_factory.mktemp("models") / "tiny")
    words = ["<unk>", "<s>", "</s>", *(f"w{index}" for index in range(tiny.VOCAB - 3))]
    entries = {"model": "llama", "tokens": words, "scores": [0.0] * tiny.VOCAB, "bos_token_id": 1, "eos_token_id": 2}
    entries["token_type"] = [2, 3, 3] + [1] * (tiny.VOCAB - 3)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in entries.items()}
    gguf_writer.write(folder, folder.parent / "tiny.gguf", metadata=metadata)
    return save_tokenizer(folder)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    """Makes an environment that holds one requirement. They are large, so they do not outlive the tests."""
    folder = tmp_path_factory.mktemp("environments")
    yield lambda name, requirement: Environment(folder / name, requirement, folder / "programs")
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def plain(fresh, wheel):
    return fresh("plain", wheel)


@pytest.fixture(params=USES)
def one_extra(request, fresh, wheel):
    return fresh(request.param, f"{wheel}[{request.param}]"), USES[request.param]


@pytest.fixture(scope="module")
def from_git(fresh):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git clone")
    url = ROOT.as_uri().replace("file://", "git+file://localhost")  # older releases of pip refuse a URL with no host
    return fresh("git", f"jaxinfer[{','.join(USES)}] @ {url}")


def advice(environment, extra, model):
    """The command that the message names, when a feature is used without its extra."""
    with pytest.raises(Failed) as failure:
        USES[extra](environment, model)
    found = re.search(r"""pip install (["']).*?\1""", str(failure.value).splitlines()[-1])
    assert found, failure.value
    return shlex.split(found[0])


def test_a_plain_wheel_answers(plain, model):
    use_the_command(plain, model)


@pytest.mark.parametrize("extra", USES)
def test_a_plain_wheel_names_the_missing_extra(plain, extra, model):
    assert advice(plain, extra, model) == ["pip", "install", f"jaxinfer[{extra}]"]


def test_the_command_that_a_message_names_adds_the_extra(fresh, wheel, model):
    """pip reads the extra from the copy that is installed, so jaxinfer need not be on an index."""
    environment = fresh("advised", wheel)
    environment.install(advice(environment, "gguf", model)[-1])
    use_gguf(environment, model)


def test_each_extra_of_the_wheel_works_alone(one_extra, model):
    environment, use = one_extra
    use(environment, model)


@pytest.mark.parametrize("use", [use_the_command, *USES.values()], ids=["command", *USES])
def test_from_a_git_url(from_git, use, model):
    use(from_git, model)
