"""The command, where its standard streams are a terminal, a full disk, closed, or in another encoding."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import tokenizers

from tests.checkpoint_files import edit_json

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full, a shell and a pseudo-terminal")

PIECE = "ж\x1b]0;title\x07"


@pytest.fixture(scope="module")
def run(checkpoint, tmp_path_factory):
    """Runs the command on a model that writes PIECE whichever token it picks."""
    folder = shutil.copytree(checkpoint("llama"), tmp_path_factory.mktemp("streams") / "model")
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{index}": index for index in range(211)}, "t0"))
    backend.decoder = tokenizers.decoders.Replace(tokenizers.Regex(r"t\d+"), PIECE)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("t1")
    edit_json(folder / "config.json", **{"\x1b]0;key\x07": 1})

    def run(*arguments, redirect="", environment=(), **options):
        command = [sys.executable, "-m", "jaxinfer", *arguments]
        if arguments[0] != "plan":
            command += ["--model", folder, "--max-tokens", "2", "--max-model-len", "64"]
        shell = ["sh", "-c", f'exec "$@" {redirect}', "sh", *command]
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder.parent / "programs")} | dict(environment)
        return subprocess.run(shell, env=variables, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options)

    return run


@pytest.mark.slow
def test_a_terminal_gets_no_escape_sequences(run):
    reader, terminal = os.openpty()
    result = run("generate", "Hi", stdout=terminal, environment={"PYTHONIOENCODING": "utf-8"})
    assert os.read(reader, 999).decode() == "ж\\x1b]0;title\\x07" * 2 + "\r\n"
    assert b"\x1b" not in result.stderr and b"\\x1b]0;key" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"]])
def test_a_file_gets_the_whole_answer_in_utf8_under_any_code_page(run, command):
    result = run(*command, input="Ёж\n".encode(), environment={"PYTHONIOENCODING": "cp1252"})
    assert (result.returncode, result.stdout.decode()) == (0, PIECE * 2 + "\n")


@pytest.mark.slow
@pytest.mark.parametrize("stdin", ['[\n  {"prompt": "a", "score": NaN, "huge": 1e999}\n]', "id,prompt\n1,a"])
def test_each_prompt_gives_one_line_of_valid_json(run, stdin):
    (line,) = run("generate", "--max-num-seqs", "1", input=stdin.encode()).stdout.splitlines()
    result = json.loads(line, parse_constant=pytest.fail)
    assert (result["input"]["prompt"], result["input"].get("score"), result["text"]) == ("a", None, PIECE * 2)


@pytest.mark.slow_except("plan")
@pytest.mark.parametrize(
    ("command", "redirect", "message"),
    [
        (["plan", "--model", "Qwen3.5-4B"], ">/dev/full", "No space left"),
        (["generate", "Hi"], ">/dev/full", "No space left"),
        (["generate", "Hi"], ">&-", "output is closed"),
        (["generate"], "<&-", "input is closed"),
        (["generate", "--prompts", "-"], "<&-", "input is closed"),
        (["chat"], "<&-", "input is closed"),
    ],
    ids=["plan", "full", "no output", "no input", "no prompts", "no turns"],
)
def test_a_stream_that_fails_gets_one_line(run, command, redirect, message):
    result = run(*command, redirect=redirect)
    last = result.stderr.decode().splitlines()[-1]
    assert (
        result.returncode == 1 and last.startswith("Error: ") and message in last and b"Traceback" not in result.stderr
    )
