"""Checks an engine's blocks from the outside in, and makes the references that its results must equal."""

import collections

import jax
import numpy as np

import jaxinfer as ji
from jaxinfer.engine.executor import Executor
from jaxinfer.engine.plan import StepPlan
from tests.speculation.contents import assert_same_contents, contents

LENGTH = 64
SIZES = {"max_model_len": LENGTH, "max_num_seqs": 4, "page_size": 4, "num_pages": 24, "max_num_batched_tokens": 8}
SIZES |= {"snapshot_interval": 12, "num_snapshots": 6}


def greedy(count, **options):
    return ji.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **options)


def solo(model, prompt, params):
    """Each sample's tokens from `ji.generate`: alone, with no reuse, speculation or sharding."""
    tokens = np.zeros((1, LENGTH), np.int32)
    tokens[0, : len(prompt)] = prompt
    output = ji.generate(model, tokens, [len(prompt)], jax.random.key(0), max_new_tokens=LENGTH, sampling=params)
    counts = np.minimum(output.lengths, LENGTH - len(prompt))
    return [row[:count] for row, count in zip(output.tokens.tolist(), counts, strict=True)]


def ids(completions):
    return [completion.token_ids for completion in completions]


def around_decoding(monkeypatch, wrapper):
    """Each program that decodes becomes `wrapper(run)`, where `run()` is the program."""
    run = Executor.run

    def patched(executor, call):
        return wrapper(lambda: run(executor, call)) if call.program.decode else run(executor, call)

    monkeypatch.setattr(Executor, "run", patched)


def programs_run(monkeypatch):
    """A list that gains each program as it runs."""
    run, programs = Executor.run, []
    monkeypatch.setattr(Executor, "run", lambda self, call: (programs.append(call.program), run(self, call))[1])
    return programs


def drain(llm):
    """Steps to the end, with an audit after each step. Returns the finished completions by request and sample."""
    finished = {}
    for _ in range(400):
        if not llm.has_unfinished_requests():
            return finished
        finished |= {(each.request_id, each.sample_index): each for each in llm.step() if each.finish_reason}
        audit(llm)
    raise AssertionError("no progress")


def entries(llm):
    """Each entry of the prefix index, with the tokens that lead to it."""
    index = llm._engine.core.scheduler._prefix_cache
    found = [([], index._root)]
    for tokens, node in found:
        found += [
            (tokens[: node.length] + list(key), each)
            for kind in (node.children, node.resume_points)
            for key, each in kind.items()
        ]
    return found[1:]


def audit(llm):
    """Counts every block's holders afresh, and checks that no two sequences can write to one."""
    stats, scheduler = llm.stats(), llm._engine.core.scheduler
    for name, pool in scheduler.pools.items():
        held, pinned = collections.Counter(), {entry.blocks[name] for _, entry in entries(llm) if name in entry.blocks}
        rows = {
            running: pool.table[running.row, : pool.num_held[running.row]].tolist()
            for running in scheduler.running.values()
        }
        for blocks in rows.values():
            held.update(blocks)
        assert (pool.table >= 0).sum() == held.total()
        assert dict(held) == {block: count for block, count in enumerate(pool.holders.tolist()) if count}
        use = stats.pools[name]
        assert (use.in_use, use.cached) == (len(held), len(pinned - held.keys()))
        assert use.free + use.cached + use.in_use == use.total == len(pool.holders)
        for running, blocks in rows.items():
            assert len(blocks) >= pool.spec.blocks_for(running.cached)
            writable = blocks[running.cached // pool.spec.block_tokens :] if pool.spec.block_tokens else blocks
            assert all(held[block] == 1 for block in writable)
            assert pool.spec.block_tokens or not pinned & set(writable)


def assert_snapshots_are_states(llm, model):
    """Every snapshot equals the state of a fresh prefill of its tokens. Returns their lengths."""
    core, lengths = llm._engine.core, []
    copies = {name: pool.take_copies() for name, pool in core.scheduler.pools.items()}
    core.runner.start(StepPlan(core.scheduler.tables, copies))()
    pools = core.executor.arrays.cache.groups["recurrent"].pools
    for tokens, entry in entries(llm):
        if "recurrent" in entry.blocks:
            padded = np.pad(tokens, (0, LENGTH - len(tokens)))[None]
            cache, _ = ji.prefill(model, ji.init_cache(model, num_seqs=1, max_model_len=LENGTH), padded, [entry.length])
            slot = entry.blocks["recurrent"]
            kept = {(layer, name): np.asarray(array)[slot] for layer in pools for name, array in pools[layer].items()}
            assert_same_contents(kept, {key: value for key, value in contents(cache, 0).items() if key in kept})
            lengths.append(entry.length)
    return sorted(lengths)
