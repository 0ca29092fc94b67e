import json

import pytest
import typer.main
from typer.testing import CliRunner

from jaxinfer import cli
from jaxinfer.bench import report, suite, tables
from jaxinfer.bench.decoding import Run
from jaxinfer.checkpoint.random_weights import find_config
from tests.tiny import CONFIGS


def test_every_row_names_a_model_and_options_that_exist():
    bench = typer.main.get_command(cli.app).commands["bench"]
    for row in (row for rows in suite.TABLES.values() for row in rows):
        if isinstance(row, str):
            assert bench.make_context("bench", row.split()).params["as_json"] is False
        else:
            assert row.run.context + row.run.steps < find_config(tables.CONFIGS.get(row.model, row.model)).max_model_len


@pytest.mark.parametrize(
    ("options", "cause"), [("--table nope", "not one of"), ("--table cpu --batch 2", "only --json")]
)
def test_bad_options_are_refused(options, cause):
    assert cause in str(CliRunner().invoke(cli.app, ["bench", *options.split()]).exception)


@pytest.mark.slow
def test_rows_take_turns_and_a_failure_stops_no_other(monkeypatch, tmp_path, capsys):
    (file := tmp_path / "tiny.json").write_text(json.dumps(CONFIGS["llama"]))
    rows = [tables.Steps("tiny", 2, Run(20, 40, 1, "auto")), tables.Steps("tiny", 1, Run(20, 40, 1, "pallas"))]
    monkeypatch.setitem(tables.CONFIGS, "tiny", CONFIGS["llama"])
    monkeypatch.setitem(
        suite.TABLES, "small", [*rows, f"--model {file} --context 20 --steps 40 --batch 2 --dtype bfloat16"]
    )
    together, alone = suite.measure(["small"], print)
    (timed, refused), (usual,) = together["results"], alone["results"]
    assert "kernels='pallas' cannot run" in refused["failure"] and together["device"] == alone["device"] == "cpu"
    assert timed["peak_memory_gb"] == usual["peak_memory_gb"]
    assert timed["tokens_per_s"] * timed["step_ms"] == pytest.approx(2000)
    report.show(together)
    assert "context=20" in capsys.readouterr().out
