"""`jaxinfer bench --llama-bench`, with a script in the place of llama.cpp's program. No time is judged."""

import json
import os
import sys

import jax
import pytest
from typer.testing import CliRunner

from jaxinfer.bench import decoding, report
from jaxinfer.bench.llama_cpp import LlamaBench
from jaxinfer.cli import app

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="runs a script as a program, and counts its cores")

TIMINGS = [{"model_type": "tiny Q8_0", "avg_ts": 50.0, "samples_ts": [100.0, 10.0, 40.0]}]


@pytest.fixture
def files(tmp_path):
    """Makes a program that notes its arguments and then runs `code`, and a file whose name a shell would split."""

    def make(code=f"print(json.dumps({TIMINGS}))"):
        program, gguf = tmp_path / "llama bench", tmp_path / "a $model; b.gguf"
        noting = "import json, pathlib, sys\npathlib.Path(sys.argv[0] + '.json').write_text(json.dumps(sys.argv[1:]))"
        program.write_text(f"#!{sys.executable}\n{noting}\n{code}\n")
        program.chmod(0o755)
        gguf.touch()
        return str(program), str(gguf)

    return make


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(decoding, "measure", lambda model, batch, run: {"batch": batch, "tokens_per_s": 30.0})
    monkeypatch.setattr(report, "read_bandwidth", lambda: 1e9)
    was_caching = jax.config.jax_enable_compilation_cache
    yield lambda *arguments: CliRunner().invoke(app, ["bench", *map(str, arguments)])
    jax.config.update("jax_enable_compilation_cache", was_caching)


def test_it_gets_the_same_work_and_its_median_is_reported(bench, files, checkpoint, tmp_path):
    program, gguf = files()
    sizes = "--context", 20, "--steps", 7, "--repeats", 3
    run = bench("--model", checkpoint("qwen2"), *sizes, "--llama-bench", program, "--gguf", gguf, "--json")
    output = json.loads(run.stdout)
    (result,) = output["results"]
    assert output["llama_cpp_model"] == "tiny Q8_0"
    assert (result["llama_cpp_tokens_per_s"], result["speedup_over_llama_cpp"]) == (40, 0.75)
    words = json.loads((tmp_path / "llama bench.json").read_text())
    expected = {"-m": gguf, "-p": "0", "-d": "20", "-n": "7", "-r": "3", "-t": str(len(os.sched_getaffinity(0)))}
    expected |= {"-o": "json"} | ({"-ngl": "0"} if jax.default_backend() == "cpu" else {})
    assert dict(zip(words[::2], words[1::2], strict=True)) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--llama-bench PROGRAM", "go together"),
        ("--gguf FILE", "go together"),
        ("--llama-bench PROGRAM --gguf FILE --batch 1 --batch 2", "at --batch 1"),
        ("--llama-bench PROGRAM --gguf FILE --gradient", "plain timing"),
        ("--llama-bench PROGRAM --gguf FILE --startup", "plain timing"),
        ("--llama-bench ./absent --gguf FILE", "'./absent' is not a program"),
        ("--llama-bench FILE --gguf FILE", "is not a program"),
        ("--llama-bench PROGRAM --gguf .", "'.' is not a file"),
        ("--llama-bench PROGRAM --gguf COMMA", "comma"),
    ],
)
def test_bad_requests_fail_before_the_model_is_opened(bench, files, tmp_path, arguments, message):
    paths = dict(zip(("PROGRAM", "FILE"), files(), strict=True)) | {"COMMA": tmp_path / "a,b.gguf"}
    paths["COMMA"].touch()
    error = bench("--model", "./no-model", *(paths.get(word, word) for word in arguments.split())).exception
    assert isinstance(error, ValueError) and message in str(error)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("sys.exit('loading\\nerror: failed to load model')", "status 1: error: failed to load model$"),
        ("sys.exit(3)", "status 3: it gave no reason"),
        ("sys.stdout.buffer.write(b'usage: \\xff')", "timings, but 'usage"),
        ("print([])", "timings"),
        ("print([{}])", "timings"),
        ("print(7)", "timings"),
        ("print(json.dumps([{'model_type': 'a', 'samples_ts': [0]}]))", "timings"),
    ],
)
def test_a_failure_is_explained(files, code, message):
    with pytest.raises(ValueError, match=message):
        LlamaBench.find(*files(code)).measure(decoding.Run(20, 7, 3, "auto"))


def test_a_file_that_cannot_be_started(files):
    _, gguf = files()
    os.chmod(gguf, 0o755)
    with pytest.raises(ValueError, match="Cannot start"):
        LlamaBench.find(gguf, gguf).measure(decoding.Run(20, 7, 3, "auto"))
