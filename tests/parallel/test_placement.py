import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxinfer as ji
from tests.tiny import CONFIGS


def held(tree):
    return sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize("sizes", [{}, {"ep": 2, "tp": 2, "dcp": 2}, {"dcp": 3}], ids=str)
def test_the_report_gives_the_bytes_of_the_real_arrays(sharded, sizes):
    model = sharded(**sizes)
    groups = ji.init_cache(model, num_seqs=5, max_model_len=64, num_pages=7).groups
    report = ji.plan_placement(CONFIGS["qwen3_5_moe"], **sizes, dtype="float32", max_num_seqs=5, num_pages=7)
    expected = held(model), held(groups["full_attention"].pools), held(groups["recurrent"].pools)
    assert (report.weight_bytes, report.page_bytes, report.state_bytes) == expected
    assert report.max_tokens == 7 * 64 * sizes.get("dcp", 1) and report.fits


@pytest.mark.parametrize(
    ("count", "drafter", "has_head"), [(0, "auto", False), (2, "auto", True), (2, "ngram", False), (0, "mtp", True)]
)
def test_a_head_takes_memory_only_when_it_is_asked_for(with_mtp, count, drafter, has_head):
    model = ji.LLM(with_mtp(), num_speculative_tokens=count, drafter=drafter).model
    assert model.has_mtp_head == has_head
    if drafter == "auto":
        config = CONFIGS["qwen3_5_moe"] | {"mtp_num_hidden_layers": 1}
        assert ji.plan_placement(config, dtype="float32", num_speculative_tokens=count).weight_bytes == held(model)


def test_it_says_what_is_replicated_and_what_fits():
    report = ji.plan_placement(CONFIGS["llama"], dcp=4, device_memory=1e6)
    copies = {entry.name: (entry.copies, entry.reason) for entry in report.replicated}
    assert copies["self_attn.o_proj"] == (4, "6 attention heads do not divide over dcp=4")
    assert not any("mlp" in name or "cache" in name for name in copies)
    page = report.page_bytes / report.num_pages
    assert 0 <= 0.9e6 - report.weight_bytes - report.page_bytes < page
    assert "does not fit" in repr(ji.plan_placement("Qwen3.5-397B-A17B", ep=8))


def test_dispatch_bytes_are_those_of_the_buffers():
    report = ji.plan_placement(CONFIGS["qwen3_5_moe"], ep=4, max_dispatch_tokens_per_rank=20)
    tokens, ids, whole = np.ones((20, 48), "bfloat16"), np.ones((20, 3), int), jax.P()

    def rows(tokens, ids):
        return ji.dispatch(tokens, ids, num_experts=8, max_dispatch_tokens_per_rank=20).tokens

    on_rank = jax.shard_map(rows, mesh=ji.make_mesh(ep=4), in_specs=whole, out_specs=whole, check_vma=False)
    assert report.dispatch_bytes == 2 * jax.jit(on_rank)(tokens, ids).nbytes + 2 * 4 * tokens.nbytes


def test_heads_that_divide_but_would_straddle_groups():
    reasons = {entry.name: entry.reason for entry in ji.plan_placement("Qwen3.5-27B", tp=6).replicated}
    assert "24 attention heads would not fall into whole groups" in reasons["self_attn.o_proj"]
    assert reasons["full_attention cache"] == "4 key heads do not divide over tp=6"


COMPILE_FROM_SHAPES = """
import json, jax
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 32)
import jaxinfer as ji
from jaxinfer.models.presets import PRESETS
from jaxinfer.checkpoint.random_weights import find_config
from jaxinfer.models.spmd import placed_specs

config = PRESETS["Qwen3.5-397B-A17B"] | {"num_hidden_layers": 4, "mtp_num_hidden_layers": 0}
sizes = {"ep": 8, "tp": 2, "dcp": 2}
mesh = ji.make_mesh(**sizes)
model = jax.tree.map(
    lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype("bfloat16"), sharding=jax.NamedSharding(mesh, w.partition)),
    placed_specs(find_config(config), mesh),
)
make_cache = jax.jit(lambda model: ji.init_cache(model, num_seqs=64, max_model_len=8192, num_pages=4096))
cache = make_cache.lower(model).compile().out_info
step = jax.jit(ji.decode_step, donate_argnums=1)
step = step.lower(model, cache, jax.ShapeDtypeStruct((64,), "int32"))
memory = step.compile().memory_analysis()
report = ji.plan_placement(config, **sizes, max_num_seqs=64, num_pages=4096)
planned = report.weight_bytes + report.page_bytes + report.state_bytes
print(json.dumps([memory.argument_size_in_bytes, memory.temp_size_in_bytes, planned]))
"""


@pytest.mark.slow
def test_the_largest_model_compiles_from_shapes_in_the_memory_planned():
    arguments, temporary, planned = json.loads(subprocess.check_output([sys.executable, "-c", COMPILE_FROM_SHAPES]))
    assert arguments == pytest.approx(planned, rel=1e-3)
    assert temporary < 0.1 * planned  # the share that the report keeps free
