"""Two processes, joined on loopback."""

import json
import socket
import subprocess
import sys

import jax

import jaxinfer as ji

PROMPTS, LENGTHS = [[5, 9, 100, 17, 3], [8, 0, 0, 0, 0]], [5, 1]
HOST = f"""
import json, sys, jax
folder, port, process = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(f"127.0.0.1:{{port}}", 2, int(process), coordinator_bind_address=f"127.0.0.1:{{port}}")
import jaxinfer as ji

model = ji.load(folder, mesh=ji.make_mesh(ep=2, dcp=2))
out = ji.generate(model, {PROMPTS}, {LENGTHS}, jax.random.key(3), max_new_tokens=12, sampling=ji.SamplingParams())
print(json.dumps([len(model.embedding.addressable_shards), out.sequences.tolist()]))
"""


def test_two_hosts_give_the_tokens_of_one(moe, checkpoint):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-c", HOST, checkpoint("qwen3_5_moe"), str(port)]
    hosts = [subprocess.Popen([*command, str(process)], stdout=subprocess.PIPE, text=True) for process in range(2)]
    try:
        outputs = [json.loads(host.communicate(timeout=300)[0].splitlines()[-1]) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    expected = ji.generate(moe, PROMPTS, LENGTHS, jax.random.key(3), max_new_tokens=12, sampling=ji.SamplingParams())
    assert outputs == [[2, expected.sequences.tolist()]] * 2
