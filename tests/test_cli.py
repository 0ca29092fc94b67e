"""The command, run as a user runs it."""

import json
import os
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import typer.main
import typer.testing

import jaxinfer as ji
from jaxinfer import cli
from tests.tiny import Reference
from tests.tiny_tokenizer import save_tokenizer


def jaxinfer(*arguments, stdin="", **environment):
    command = [sys.executable, "-m", "jaxinfer", *map(str, arguments)]
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    return subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", env=inherited | environment)


@pytest.mark.parametrize("name", ["generate", "chat", "serve", "bench", "plan"])
def test_help_explains_every_flag_and_spells_it_out_in_a_narrow_terminal(name):
    shown = typer.testing.CliRunner().invoke(cli.app, [name, "--help"], env={"COLUMNS": "80"}).output
    options = typer.main.get_command(cli.app).commands[name].params
    assert [each.name for each in options if not each.help] == []
    assert [flag for each in options for flag in each.opts if flag.startswith("--") and flag not in shown] == []


@pytest.fixture
def folder(checkpoint, tmp_path):
    return save_tokenizer(shutil.copytree(checkpoint("qwen2"), tmp_path / "model"))


@pytest.mark.slow
def test_the_default_model_answers_and_its_programs_are_cached(smollm, tmp_path):
    environment = {"XDG_CACHE_HOME": str(tmp_path), "XLA_FLAGS": "", **_hub_cache()}
    run = jaxinfer("generate", "What is the capital of France?", **environment)
    assert (run.returncode, run.stdout) == (0, "The capital of France is Paris.\n")
    assert "Compiling" in run.stderr and "Warning" not in run.stderr
    assert any("decode" in path.name for path in (tmp_path / "jaxinfer").iterdir())
    assert list((tmp_path / "jaxinfer").glob("jit_convert_element_type-*")), "the smallest programs are kept too"


def _hub_cache():
    import huggingface_hub

    return {"HF_HUB_CACHE": huggingface_hub.constants.HF_HUB_CACHE}


@pytest.mark.slow
def test_on_a_mesh_with_a_cache_that_cannot_be_written(folder):
    import jaxinfer as ji

    options = ["--model", folder, "--raw", "--max-tokens", 6, "--temperature", 0, "--dtype", "float32", "--verbose"]
    options += ["--tp", 2, "--dcp", 2, "--virtual-devices"]
    run = jaxinfer("generate", "abc", *options, JAX_COMPILATION_CACHE_DIR=str(folder / "config.json" / "cache"))
    tokenizer = ji.load_tokenizer(folder)
    assert run.stdout == tokenizer.decode(Reference(folder).greedy(tokenizer.encode("abc"), 6)) + "\n"
    assert run.stderr.count("cannot be written") == 1
    assert "paged_attention: plain" in run.stderr and "Cut off after 6 tokens" in run.stderr


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    """Commands that share their compiled programs."""
    return {"JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.mktemp("programs"))}


GREEDY = ["--max-tokens", 6, "--temperature", 0, "--dtype", "float32", "--max-model-len", 128]


@pytest.mark.slow
def test_constraints_come_from_options_and_from_a_tables_cells(folder, quick):
    (schema := folder / "schema.json").write_text('{"enum": ["Yes", "No"]}', encoding="utf-16")
    table = 'prompt,structured_outputs,bad_words,prompt_logprobs\nHi,,,0\nHi,"{""choice"": [""A"", ""B""]}",A,\n'
    options = ["--model", folder, *GREEDY, "--json-schema", schema, "--bad-word", "N", "--logit-bias", '{"5": 1}']
    run = jaxinfer("generate", *options, "--raw", stdin=table, **quick)
    first, second = sorted(map(json.loads, run.stdout.splitlines()), key=lambda result: result["line"])
    assert (first["text"], second["text"]) == ('"Yes"', "B") and len(first["prompt_logprobs"]) == 3
    assert "Give only one of" in jaxinfer("generate", "Hi", *options, "--choice", "a").stderr
    assert "left no token" in jaxinfer("generate", "Hi", *options, "--bad-word", "Y", **quick).stderr


@pytest.mark.slow
def test_prompts_from_standard_input_become_json_lines(folder, quick):
    import jaxinfer as ji

    records = [{"prompt": "Hi", "id": "a"}, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "n": 2}]
    records.append({"prompt": [4, 5]})
    stdin = "\ufeff" + "\r\n\r\n".join(map(json.dumps, records))
    run = jaxinfer("generate", "--model", folder, *GREEDY, "--max-num-seqs", 1, stdin=stdin, **quick)
    results = [json.loads(line) for line in run.stdout.splitlines()]
    reference, tokenizer = Reference(folder), ji.load_tokenizer(folder)
    answer = reference.greedy(tokenizer.encode_chat(records[1]["messages"]), 6)
    expected = [(1, 0, answer), (3, 0, answer[:2]), (3, 1, answer[:2]), (5, 0, reference.greedy([4, 5], 6))]
    assert [(each["line"], each["sample_index"], each["token_ids"]) for each in results] == expected
    assert results[0]["input"] == records[0] and results[0]["text"] == tokenizer.decode(answer)

    run = jaxinfer("generate", "--model", folder, *GREEDY, "--prompts", "-", stdin="fine\n" + "a" * 200, **quick)
    assert (run.returncode, run.stdout) == (1, "") and "Line 2 of standard input: The prompt has 2" in run.stderr


def test_chat_remembers_and_resumes_from_the_cache(folder, quick):
    import jaxinfer as ji

    run = jaxinfer("chat", "--model", folder, *GREEDY, "--verbose", stdin="Hi\n\nMore\n/clear\nHi\n", **quick)
    reference, tokenizer, messages, answers = Reference(folder), ji.load_tokenizer(folder), [], []
    for turn in ("Hi", "More"):
        messages.append({"role": "user", "content": turn})
        answers.append(tokenizer.decode(reference.greedy(tokenizer.encode_chat(messages), 6)))
        messages.append({"role": "assistant", "content": answers[-1]})
    assert (run.returncode, run.stdout) == (0, "".join(f"{answer}\n" for answer in [*answers, answers[0]]))
    assert re.findall(r"(\d+) of \d+ prompt", run.stderr) == ["0", "21", "21"]


@pytest.mark.slow
def test_a_closed_pipe_ends_it_quietly(folder, quick):
    command = [sys.executable, "-m", "jaxinfer", "generate", "Hi", "--model", folder, *map(str, GREEDY)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=os.environ | quick) as process:
        process.stdout.close()
        assert process.stderr.read().decode().splitlines()[-1].startswith("Compiling")


@pytest.mark.slow_except("arguments2-does not exist")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", ""], "The prompt is empty"),
        (["generate", "a", "--top-p", "7"], "top_p=7.0"),
        (["generate", "a", "--model", "./absent"], "does not exist"),
        (["generate", "a" * 600, "--model", "FOLDER"], "max_model_len=512"),
        (["generate", "a", "--model", "FOLDER", "--ep", "64"], "--virtual-devices"),
        (["plan", "--model", "Qwen3.5-35B-A3B", "--ep", "3"], "ep can be 1, 2, 4"),
        (["bench", "--model", "Qwen3.5-3B"], "The presets are: Qwen3.5-0.8B"),
    ],
)
def test_bad_input_gets_one_line_and_no_traceback(folder, tmp_path, arguments, message):
    arguments = [folder if argument == "FOLDER" else argument for argument in arguments]
    run = jaxinfer(*arguments, XDG_CACHE_HOME=str(tmp_path), HF_HUB_OFFLINE="1")
    assert (run.returncode, run.stdout) == (1, "") and "Traceback" not in run.stderr
    assert run.stderr.splitlines()[-1].startswith("Error: ") and message in run.stderr.splitlines()[-1]


@pytest.mark.slow
def test_the_commands_take_a_quantization_and_an_fp8_cache(folder):
    options = "--model", folder, "--quantization", "int8", "--kv-cache-dtype", "fp8"
    assert "int8 with float32" in jaxinfer("generate", "Hi", *options, "--max-tokens", 2, "--verbose").stderr
    report = json.loads(jaxinfer("bench", *options, "--context", 4, "--steps", 8, "--json").stdout)
    assert (report["quantization"], report["kv_cache_dtype"]) == ("int8", "fp8")
    expected = ji.plan_placement(folder, quantization="int8", kv_cache_dtype="fp8")
    assert json.loads(jaxinfer("plan", *options, "--json").stdout)["num_pages"] == expected.num_pages


@pytest.mark.slow
def test_bench_reports_consistent_figures(folder, capsys):
    from jaxinfer.bench.report import show

    report = json.loads(
        jaxinfer("bench", "--model", folder, "--batch", 2, "--context", 20, "--dtype", "float32", "--json").stdout
    )
    (result,) = report["results"]
    assert result["tokens_per_s"] * result["step_ms"] == pytest.approx(2000)
    weights = 4 * sum(weight.numel() for weight in Reference(folder).model.parameters()) - 4 * 211 * 48
    keys_and_values = 2 * (20 + 64) * 2 * 2 * 2 * 16 * 4  # rows, mean length, layers, both, heads, size, bytes
    assert result["floor_ms"] * report["read_gb_per_s"] * 1e6 == pytest.approx(weights + keys_and_values)
    show(report)
    assert "peak_memory_gb" in capsys.readouterr().out


@pytest.mark.slow
def test_bench_times_drafts_the_engine_and_its_requests(folder):
    import jaxinfer as ji
    from jaxinfer.bench import decoding, engine

    model, run = ji.load(folder, dtype="float32"), decoding.Run(20, 40, 1, "auto", num_drafts=2)
    result = decoding.measure(model, 1, run)
    assert result["speculative_step_ratio"] == pytest.approx(result["speculative_step_ms"] / result["step_ms"])
    assert result["speculative_tokens_per_s"] * result["speculative_step_ms"] / 1000 > 1  # some drafts were accepted
    result = engine.measure_requests(model, 1, run)
    assert (result["prompt_tokens"], result["cached_tokens"], result["few_requests"]) == (511, 510, 2)
    result = engine.measure_throughput(model, 1, run, num_requests=2)
    assert result["total_tokens_per_s"] * result["time_s"] == pytest.approx(120) and not result["preemptions"]


@pytest.mark.slow
def test_bench_times_transformers_in_both_dtypes(folder):
    options = ["--model", folder, "--context", 20, "--steps", 40, "--repeats", 1, "--dtype", "float32", "--json"]
    (result,) = json.loads(jaxinfer("bench", "--transformers", *options).stdout)["results"]
    for dtype in ("float32", "bfloat16"):
        peer = result[f"transformers_{dtype}_tokens_per_s"]
        assert peer > 0 and result[f"speedup_over_{dtype}"] * peer == pytest.approx(result["tokens_per_s"])


@pytest.mark.slow
def test_bench_times_a_gradient_and_an_adapter(folder):
    def result(*options):
        sizes = ["--model", folder, "--context", 20, "--steps", 40, "--repeats", 1, "--dtype", "float32", "--json"]
        return json.loads(jaxinfer("bench", *sizes, *options).stdout)["results"][0]

    weights = 4 * sum(weight.numel() for weight in Reference(folder).model.parameters()) / 1e9
    whole, of_adapter = result("--gradient", "--transformers"), result("--gradient", "--lora-rank", 1)
    assert whole["gradient_ms"] > 0 and whole["transformers_gradient_ms"] > 0
    held = [(each["peak_memory_gb"] - each["temporaries_gb"]) / weights for each in (whole, of_adapter)]
    assert held == pytest.approx([2, 1], abs=0.1)  # the weights, and their gradient or that of the adapter
    step = result("--lora-rank", 4, "--schema")
    assert step["schema_step_ratio"] == pytest.approx(step["schema_step_ms"] / step["step_ms"])
    assert step["lora_step_ratio"] == pytest.approx(step["lora_step_ms"] / step["step_ms"])


@pytest.mark.slow
def test_bench_starts_a_second_process_from_the_cache_of_the_first(folder):
    from jaxinfer.bench import startup
    from jaxinfer.bench.decoding import Run

    cached_before, start = [], startup._in_new_process

    def start_and_look(request, cache):
        cached_before.append(any("decode" in name for name in os.listdir(cache)))
        return start(request, cache)

    with mock.patch.object(startup, "_in_new_process", start_and_look):
        (result,) = startup.measure(str(folder), "float32", Run(20, 1, 1, "auto"))["results"]
    assert cached_before == [False, True] and result["context"] == 20
    assert result["cold_s"] > 0 and result["cached_s"] > 0


@pytest.mark.parametrize(("arguments", "caching"), [(["Hi"], False), (["--prompts", "-"], True)])
def test_only_a_single_prompt_goes_without_the_prefix_cache(monkeypatch, arguments, caching):
    from typer.testing import CliRunner

    from jaxinfer import cli

    monkeypatch.setattr("jaxinfer.cli.options.enable_compilation_cache", mock.Mock())
    monkeypatch.setattr("jaxinfer.cli.options.LLM", llm := mock.Mock(side_effect=SystemExit))
    CliRunner().invoke(cli.app, ["generate", *arguments], input="Hi\n")
    assert llm.call_args.kwargs["enable_prefix_caching"] is caching


@pytest.mark.slow
def test_plan_needs_no_devices():
    import jaxinfer as ji

    run = jaxinfer("plan", "--model", "Qwen3.5-397B-A17B", "--ep", 8, "--dcp", 4, "--device-gb", 141, "--json")
    expected = ji.plan_placement("Qwen3.5-397B-A17B", ep=8, dcp=4, device_memory=141e9)
    assert json.loads(run.stdout)["max_tokens"] == expected.max_tokens > 0
