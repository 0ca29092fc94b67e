"""The docs' program for several hosts, in two processes that are joined on loopback."""

import json
import socket
import subprocess
import sys

import jax
import pytest

import jaxinfer as ji
from tests.doc_examples import adapted, blocks

PROMPTS, LENGTHS = [[5, 9, 100, 17, 3], [8, 0, 0, 0, 0]], [5, 1]
TWO_DEVICES = 'import jax; jax.config.update("jax_platforms", "cpu"); jax.config.update("jax_num_cpu_devices", 2)\n'
REPORT = "print([len(model.embedding.addressable_shards), out.sequences.tolist()])"


@pytest.mark.slow
def test_two_hosts_give_the_tokens_of_one(moe, checkpoint):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    replacements = {
        '"first-host:1234"': f"{address!r}, coordinator_bind_address={address!r}",
        "Qwen/Qwen3.5-35B-A3B": str(checkpoint("qwen3_5_moe")),
        "ep=8": "ep=2",
        "[[760, 6511, 314]], [3]": f"{PROMPTS}, {LENGTHS}",
        "key(0)": "key(0), sampling=ji.SamplingParams()",
    }
    *_, pure, engine = blocks("docs/guides/parallelism.md")
    engine = adapted(engine, {"[760, 6511, 314]": str(PROMPTS[0]), "max_tokens=8": "max_tokens=8, seed=0"})
    command = [sys.executable, "-c", TWO_DEVICES + adapted(pure, replacements) + engine + REPORT]
    hosts = [subprocess.Popen([*command, str(process)], stdout=subprocess.PIPE, text=True) for process in range(2)]
    try:
        lines = [host.communicate(timeout=300)[0].splitlines() for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    expected = ji.generate(moe, PROMPTS, LENGTHS, jax.random.key(0), sampling=ji.SamplingParams())
    assert [json.loads(each[-1]) for each in lines] == [[2, expected.sequences.tolist()]] * 2
    (alone,) = ji.LLM(moe).generate(PROMPTS[0], ji.SamplingParams(max_tokens=8, seed=0))
    assert json.loads(lines[0][-2]) == alone.token_ids and [host.returncode for host in hosts] == [0, 0]
