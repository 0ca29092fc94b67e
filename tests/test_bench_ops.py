"""`jaxinfer bench --op` at small shapes: its checks, its chains, and what becomes of peers. No time is judged."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxinfer as ji
from jaxinfer.bench import attention, decoding, delta_rule, grouped_matmul, op_peers, ops, report, sampling
from jaxinfer.bench.cases import Case, Peer
from jaxinfer.cli import app
from kernels_pallas.backend import MOSAIC_GPU_MIN_JAX
from tests.tiny import CONFIGS

SMALL = {
    "decode-attention": [attention.Shape(3, 200, 4, 2, 16, ragged=True)],
    "prefill-attention": [attention.Shape(1, 128, 4, 2, 16)],
    "sliding-attention": [(attention.Shape(2, 200, 4, 2, 16), 70)],
    "latent-attention": [attention.Shape(2, 130, 3, 1, 80)],
    "delta-rule": [delta_rule.Shape("verify, commit", 2, 4, 4, 2, 8), delta_rule.Shape("prefill", 1, 128, 4, 2, 8)],
    "grouped-matmul": [grouped_matmul.Shape(8, 16, 32, 16)],
    "sampling": [sampling.Shape(work, 4, 2000) for work in ("filter", "filter, draw")],
}


@pytest.fixture(autouse=True)
def no_bandwidth_test(monkeypatch):
    for module in (ops, report):
        monkeypatch.setattr(module, "read_bandwidth", lambda: 1e10)


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(ops, "OPS", {name: (SMALL[name], case) for name, (_, case) in ops.OPS.items()})
    monkeypatch.setattr(attention, "DECODE_SHAPES", [attention.Shape(2, 128, 4, 2, 16), *SMALL["decode-attention"]])
    cache = jax.config.jax_enable_compilation_cache
    yield lambda *arguments: CliRunner().invoke(app, ["bench", *arguments])
    jax.config.update("jax_enable_compilation_cache", cache)


def doubling(step=lambda x, state, call: (2 * x, state + 1)):
    def make(key):
        return jax.random.normal(key, (8,)), jax.numpy.ones(3)

    return Case({}, "plain", make, step, lambda x, state, call: (x + x, state + 1), 1e-3, size=32, calls=2)


@pytest.mark.slow
def test_every_op_is_checked_and_timed(bench, capsys):
    run = bench("--op", "all", "--json")
    assert run.exit_code == 0, run.exception
    results = json.loads(run.stdout)["results"]
    assert [result["op"] for result in results] == [name for name, shapes in SMALL.items() for _ in shapes]
    assert all("time_us" in result and result["error"] < 1e-6 for result in results)
    assert [result["peer"] for result in results if "peer_failure" in result] == ["flashinfer", "cudnn", "fla", "fla"]
    report.show({"results": results})
    assert "grouped-matmul" in capsys.readouterr().out


def test_attention_keeps_its_keys(bench):
    output = json.loads(bench("--attention", "--json").stdout)
    assert list(output) == ["op", "dtype", "device", "jax", "read_gb_per_s", "results"]
    (result,) = output["results"]
    assert " ".join(result) == "batch context heads kv_heads head_dim backend time_us tb_per_s floor_share error"


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--op", "norm"], "is not one of"), (["--op", "all", "--engine"], "stands alone")]
)
def test_bad_requests(bench, arguments, message):
    assert message in str(bench(*arguments).exception)


def test_a_wrong_result_is_reported_and_not_timed(bench, monkeypatch):
    steps = [
        lambda x, state, call: (2.1 * x, state + 1),
        lambda x, state, call: (2 * x, state),
        lambda x, state, call: ((2 * x).at[3].set(np.nan), state + 1),
        lambda x, state, call: (x @ state, state),  # does not trace
    ]
    monkeypatch.setattr(ops, "OPS", {"double": ([*map(doubling, steps), doubling()], lambda case, kernels: case)})
    run = bench("--op", "double", "--json")
    *wrong, right = json.loads(run.stdout)["results"]
    assert all("failure" in result and "time_us" not in result for result in wrong) and "time_us" in right
    assert "4 of the cases failed" in str(run.exception)


def test_the_compiler_drops_no_call_of_a_chain_and_lifts_none_out_of_its_loop(monkeypatch):
    monkeypatch.setattr(ops, "_calls", lambda case: 3)
    case = doubling(lambda x, state, call: (jax.numpy.sort(x), state))
    others, entry = ops.trace(case).long.lower().compile().as_text().split("ENTRY")
    assert (others.count(" sort("), entry.count(" sort(")) == (3, 0)


def test_routings_of_one_token_share_no_expert():
    routings = np.array(grouped_matmul.group_sizes(8, 256))
    assert (routings.sum(axis=1) == 8).all() and routings.sum(axis=0).max() == 1


@pytest.mark.skipif(jax.__version_info__ < MOSAIC_GPU_MIN_JAX, reason="the kernels need a newer JAX")
def test_the_full_cases_lower_for_cuda(monkeypatch):
    monkeypatch.setattr("kernels_pallas.backend._device_obstacle", lambda device: None)
    monkeypatch.setattr("kernels_pallas.paged_attention.storage_dtype", lambda dtype, platform: dtype)
    for _, case in ops.cases_of(["all"], "pallas"):
        text = ops.trace(case).short.lower(lowering_platforms=("cuda",)).as_text()
        assert "mosaic_gpu" in text


FAKE_TORCH = """
import runpy, sys, time, types
class Output:
    def isfinite(self): return self
    def all(self): return True
def fla(head_dim, does):
    print("noise", flush=True)
    exec(does)
    return "1.0", Output
sys.modules["torch"] = sys.modules["triton"] = types.ModuleType("torch")
sys.modules["triton.testing"] = types.SimpleNamespace(do_bench_cudagraph=lambda call, return_mode: 0.25)
serve = runpy.run_path({script!r})["serve"]
serve.__globals__["fla"] = fla
serve(__import__("json").loads(sys.argv[1]))
"""


@pytest.fixture
def fake_fla(tmp_path, monkeypatch):
    """Makes peers that run a line of Python in the real script's loop."""
    (tmp_path / "script.py").write_text(FAKE_TORCH.format(script=str(op_peers.SCRIPT)))
    monkeypatch.setattr(op_peers, "SCRIPT", tmp_path / "script.py")
    monkeypatch.setattr(op_peers, "PACKAGES", {"fla": "json", "flashinfer": "no_such_package"})
    return lambda head_dim, does: Peer("fla", {"head_dim": head_dim, "does": does})


def test_peers_that_fail_are_reported_and_spare_the_others(fake_fla, monkeypatch):
    monkeypatch.setattr(ops, "Peers", lambda peers, platform: op_peers.Peers(peers, "gpu"))
    peers = [fake_fla(1, "1 / 0"), fake_fla(1, "pass"), fake_fla(2, "sys.exit('no driver')"), Peer("flashinfer", {})]
    raised, timed, died, missing = ops.measure([dataclasses.replace(doubling(), peer=peer) for peer in peers])
    assert raised["peer_failure"] == "ZeroDivisionError: division by zero" and "time_us" in raised
    assert (timed["peer_version"], timed["peer_time_us"]) == ("1.0", 250)
    assert timed["time_over_peer"] == timed["time_us"] / 250
    assert died["peer_failure"] == "exited with status 1: no driver"
    assert missing["peer_failure"] == "no_such_package is not installed"


def test_a_peer_that_hangs_is_given_up(fake_fla, monkeypatch):
    monkeypatch.setattr(op_peers, "PATIENCE", 0.1)
    peer = fake_fla(1, "time.sleep(1000)")
    with op_peers.Peers([peer], "gpu") as peers:
        peers.wait_until_ready()
        assert peers.time(peer) == {"peer": "fla", "peer_failure": "gave no answer in 0.1 s"}


def test_the_floor_counts_no_table_of_which_a_step_reads_one_row():
    model = ji.random_model(CONFIGS["gemma4"], dtype="float32")
    whole = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    assert decoding._weight_bytes_per_step(model, 1) == whole - model._layer_embeddings.table.nbytes
