"""The scheduler against a fake runner, so nothing compiles. JAXINFER_OPERATIONS=1000000 makes it a long run."""

import collections
import dataclasses
import os
import random

import jax.numpy as jnp
import pytest

from jaxinfer.cache.groups import CacheLayout
from jaxinfer.cache.options import StepOptions
from jaxinfer.cache.specs import DraftAttentionSpec, PagedAttentionSpec, RecurrentSpec
from jaxinfer.decoding.config import Plugins
from jaxinfer.engine.config import Counters, EngineConfig
from jaxinfer.engine.request import GenerateRequest, OutputMode, ScoreRequest
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.parallel.rules import MeshShape
from jaxinfer.sampling.params import SamplingParams
from jaxinfer.speculation.mtp import MTPDrafter
from tests.engine.fake_runner import FakeRunner, continuation
from tests.test_groups import WindowSpec

OPERATIONS = int(os.environ.get("JAXINFER_OPERATIONS", "16000"))
LENGTH = 40
KINDS = {
    "attention": ["full"],
    "two shapes": ["full", "wide"],
    "hybrid": ["full", "recurrent"],
    "hybrid with a head": ["recurrent", "full", "draft"],
    "recurrent": ["recurrent"],
    "window": ["window"],
    "window beside attention": ["window", "full"],
    "all": ["window", "full", "recurrent", "draft"],
}


def engine_config(kinds, *, dcp=1, num_pages=14, budget=8, num_drafts=0, caching=True, platform="cpu", max_snapshots=3):
    mesh = MeshShape(dcp=dcp)
    options, heads = StepOptions(8, jnp.dtype("float32"), platform, mesh, 4), mesh.split_heads("cached heads", 1, 1)
    paged = {"full": PagedAttentionSpec, "window": WindowSpec, "draft": DraftAttentionSpec}
    specs = {name: kind(heads, 2, options, dcp) for name, kind in paged.items()}
    specs |= {"wide": PagedAttentionSpec(heads, 4, options, dcp), "recurrent": RecurrentSpec(heads.heads, (2,), (1, 2))}
    layout = CacheLayout(tuple(specs[kind] for kind in kinds), 4, LENGTH, options, num_pages, 3 * caching)
    plugins = Plugins(MTPDrafter() if "draft" in kinds else None)
    return EngineConfig(
        layout, None, budget, max(num_drafts, "draft" in kinds), plugins, caching, 12, max_snapshots, 18 * 10**9
    )


def new_request(tokens, count, mode=OutputMode.END, call_id=0):
    lengths = {"prompt_length": len(tokens), "max_length": min(LENGTH, len(tokens) + count)}
    rest = {"request_id": 0, "sample_index": 0, "has_siblings": False, "detokenizer": None, "prompt_index": 0}
    return GenerateRequest(
        tokens=list(tokens), call_id=call_id, output_mode=mode, params=SamplingParams(), **lengths, **rest
    )


class Simulation:
    def __init__(self, config, seed=0):
        self.rng, self.counters, self.open = random.Random(seed), Counters(), []
        self.scheduler, self.runner = Scheduler(config, self.counters), FakeRunner(config, self.rng)
        self.in_flight, self.overlapped = collections.deque(), 0
        self.texts = [[self.rng.randint(1, 40) for _ in range(LENGTH)] for _ in range(2)]

    def add(self, request):
        self.open.append(request)
        self.scheduler.waiting[request] = None
        return request

    def arrive(self):
        rng = self.rng
        tokens = (rng.choice(self.texts)[: rng.randrange(LENGTH - 4)] + rng.choices([1, 2], k=rng.randrange(4))) or [3]
        if len(tokens) > 1 and rng.random() < 0.15:
            lengths = {"prompt_length": rng.randrange(1, len(tokens)), "max_length": len(tokens)}
            self.add(ScoreRequest(tokens=tokens, prompt_index=0, call_id=0, **lengths))
        else:
            self.add(new_request(tokens, rng.choice([1, 2, 9, LENGTH]), rng.choice(list(OutputMode)), rng.randrange(3)))
        self.texts = [*self.texts[-7:], tokens]

    def step(self):
        """One round, as the engine runs it."""
        plans = []
        while not plans or self.scheduler.mid_round:
            if not self.in_flight:
                self.start(overlaps=False)
            plans.append(self.take_results())
        return plans

    def overlap(self):
        """Takes in one plan's results, after it has started the next."""
        for _ in range(2 - len(self.in_flight)):
            self.start(overlaps=True)
        self.take_results()

    def start(self, overlaps):
        ends_a_round, plan = self.scheduler.mid_round, self.scheduler.plan(overlaps=overlaps)
        assert plan.prefill or plan.decode or self.in_flight or ends_a_round or not self.open
        self.overlapped += bool(plan and self.in_flight)
        if plan or not self.in_flight:
            self.in_flight.append((plan, self.runner.run(plan)))

    def take_results(self):
        plan, results = self.in_flight.popleft()
        for request in self.scheduler.apply(plan, results):
            if request.ended:
                self.finish(request)
        return plan

    def finish(self, request):
        self.scheduler.remove(request)
        self.open.remove(request)
        prompt, new = request.tokens[: request.prompt_length], request.tokens[request.prompt_length :]
        if isinstance(request, ScoreRequest):
            assert request.logprobs == [
                -float(position) for position in range(len(prompt) - 1, len(request.tokens) - 1)
            ]
        else:
            assert new == continuation(prompt, request.max_length)
        self.texts.append(request.tokens)

    def abort(self):
        if self.open:
            request = self.open.pop(self.rng.randrange(len(self.open)))
            request.ended = "abort"
            self.scheduler.remove(request)

    def preempt(self):
        if self.scheduler.running and not self.in_flight:
            self.scheduler.preempt_newest()

    def evict(self):
        name, pool = self.rng.choice(list(self.scheduler.pools.items()))
        if pool.spec.block_tokens:
            self.scheduler._prefix_cache.make_room({name: (count := min(self.rng.randrange(20), pool.num_available))})
            assert pool.num_free >= count

    def audit(self):
        """Counts every block's holders and pins afresh."""
        entries = [self.scheduler._prefix_cache._root]
        for entry in entries:
            entries += [*entry.children.values(), *entry.resume_points.values()]
        for name, pool in self.scheduler.pools.items():
            held = collections.Counter(
                block for each in self.scheduler.running.values() for block in pool.held(each.row)
            )
            pinned = collections.Counter(entry.blocks[name] for entry in entries if name in entry.blocks)
            pinned.update(each.lease.snapshot.get(name) for each in self.scheduler.running.values())
            blocks = range(len(pool.holders))
            assert (
                pool.holders.tolist() == [held[block] for block in blocks]
                and (pool.table >= 0).sum() == pool.holders.sum()
            )
            assert pool.pins.tolist() == [pinned[block] for block in blocks]
        assert {*self.open} == {*self.scheduler.running, *self.scheduler.waiting}

    def drain(self):
        for _ in range(LENGTH * LENGTH * len(self.open)):
            if self.open:
                self.step()
        assert not self.open and not any(pool.holders.any() for pool in self.scheduler.pools.values())


@pytest.mark.timeout(400 + OPERATIONS // 1000)
@pytest.mark.parametrize("kinds", KINDS.values(), ids=KINDS)
def test_random_operations_lose_no_block_and_always_make_progress(kinds, no_compilation):
    totals = collections.Counter()
    with no_compilation():
        for seed in range(OPERATIONS // len(KINDS) // 200):
            rng = random.Random(seed)
            dcp, sizes = rng.choice([1, 2]), {"budget": rng.choice([3, 8, 128]), "num_drafts": rng.choice([0, 1, 4])}
            sizes |= {"platform": rng.choice(["cpu", "gpu"]), "max_snapshots": rng.choice([3, 7])}
            config = engine_config(
                kinds, dcp=dcp, num_pages=rng.choice([10, 14, 24]) // dcp, caching=seed % 5 > 0, **sizes
            )
            if "window" in kinds and seed % 2:  # a pool that cannot hold a whole prompt
                layout = dataclasses.replace(config.layout, window_pages=rng.choice([6, 8]) if dcp == 1 else 4)
                config = dataclasses.replace(config, layout=layout)
                totals["leads"] += config.lead < LENGTH
            run = Simulation(config, seed)
            for operation in rng.choices(
                [run.arrive, run.step, run.overlap, run.abort, run.preempt, run.evict], [6, 8, 16, 1, 1, 1], k=200
            ):
                operation()
                run.audit()
            run.drain()
            totals.update(
                hits=run.counters.cached_tokens, preemptions=run.counters.preemptions, overlapped=run.overlapped
            )
    assert totals["hits"] and totals["preemptions"] and totals["overlapped"]
    assert totals["leads"] or "window" not in kinds


def test_a_full_hit_has_its_lookahead_in_the_plan():
    run = Simulation(engine_config(KINDS["hybrid with a head"], num_drafts=6))
    run.add(new_request([5] * 8, 1))
    run.drain()
    request = run.add(new_request([5] * 8, 30, OutputMode.STREAM))
    plan = run.scheduler.plan()
    (work,) = plan.decode
    assert request.num_cached_tokens == work.cached == 7 and plan.steps == 1
    assert plan.tables["draft_attention"].num_held[work.row] * 4 >= 7 + 7 + 5  # what is cached, verified and drafted


def test_a_window_holds_only_its_live_pages_and_still_hits():
    run, prompt = Simulation(engine_config(KINDS["window beside attention"], num_pages=24)), list(range(1, 31))
    for cached in (0, 29):
        request = run.add(new_request(prompt, 9, OutputMode.STREAM))
        while not request.logprobs:
            run.step()
        in_use = {name: pool.use.in_use for name, pool in run.scheduler.pools.items()}
        assert (request.num_cached_tokens, in_use) == (cached, {"window": 2, "full_attention": 8})
        run.drain()


def test_a_short_window_pool_keeps_the_ends_of_two_chats():
    """Each fills nearly all of it."""
    config = engine_config(KINDS["window beside attention"], num_pages=24, budget=4)
    run = Simulation(dataclasses.replace(config, layout=dataclasses.replace(config.layout, window_pages=9)))
    chats = [[1] * 30, [2] * 30]
    for turn in range(3):
        for index, chat in enumerate(chats):
            request = run.add(new_request([*chat, 3], 1))
            run.drain()
            assert request.num_cached_tokens == (len(chat) - 1 if turn else 0)
            chats[index] = request.tokens


@pytest.mark.parametrize(("kinds", "misses"), [("window", 1), ("window beside attention", 2)])
def test_a_shared_prefix_hits_though_old_requests_have_filled_the_window_pool(kinds, misses):
    """Beside full attention, its pages are kept once a second request has shown where the prompts branch."""
    config = engine_config(KINDS[kinds], num_pages=60, budget=4)
    run = Simulation(dataclasses.replace(config, layout=dataclasses.replace(config.layout, window_pages=20)))
    requests = []
    for prompt in [[token] * 10 for token in range(10, 30)] + [[1] * 12 + [token] * 22 for token in range(2, 7)]:
        requests.append(run.add(new_request(prompt, 1)))
        run.drain()
    assert [each.num_cached_tokens for each in requests[-5:]] == [0] * misses + [12] * (5 - misses)


def test_a_long_prompt_waits_for_all_that_its_window_will_hold():
    """Started with less, it would be preempted again and again, while the first waited for it to be prefilled."""
    config = engine_config(KINDS["window"], dcp=2, budget=3, num_drafts=4, caching=False)
    run = Simulation(dataclasses.replace(config, layout=dataclasses.replace(config.layout, window_pages=4)))
    run.add(new_request([1] * 7, 9))
    run.add(new_request([2] * 30, 2))
    run.drain()
    assert not run.counters.preemptions


def test_dcp_splits_pages_and_leaves_one_state_to_a_row():
    for dcp, pages in ((1, 8), (2, 4)):
        run = Simulation(engine_config(KINDS["hybrid"], dcp=dcp, budget=128, caching=False))
        run.add(new_request([1] * 30, 9, OutputMode.STREAM))
        run.step()
        assert [pool.use.in_use for pool in run.scheduler.pools.values()] == [pages, 1]


@pytest.mark.parametrize(
    ("platform", "mode", "call_id", "tokens"),
    [
        ("gpu", OutputMode.END, 0, 32),
        ("gpu", OutputMode.STREAM, 0, 8),
        ("gpu", OutputMode.END, 1, 8),
        ("cpu", OutputMode.END, 0, 8),
    ],
)
def test_an_accelerator_prefills_several_passes_at_once_unless_that_keeps_someone_waiting(
    platform, mode, call_id, tokens
):
    run = Simulation(engine_config(KINDS["attention"], num_pages=24, platform=platform))
    run.add(new_request([1] * 17, 2))
    run.add(new_request([2] * 25, 2, mode, call_id))
    assert sum(work.to_prefill for work in run.step()[0].prefill) == tokens
    run.drain()


@pytest.mark.parametrize(("kinds", "choices"), [("attention", 4), ("hybrid", 1)])
def test_short_runs_share_a_pass_on_a_cpu(kinds, choices):
    run = Simulation(engine_config(KINDS[kinds], budget=64))
    for token in range(4):
        run.add(ScoreRequest(tokens=[token] * 3, prompt_index=0, call_id=0, prompt_length=2, max_length=3))
    assert len(run.step()[0].prefill) == choices
    run.drain()


@pytest.mark.parametrize("kinds", ["attention", "hybrid"])
def test_a_first_token_is_planned_while_its_prompt_is_in_flight(kinds):
    run = Simulation(engine_config(KINDS[kinds]))
    for cached in (0, 6):  # the second has the snapshot that was taken between the two plans
        request = run.add(new_request([5] * 7, 9, OutputMode.LISTEN))
        run.overlap()
        assert request.num_cached_tokens == cached and (cached or run.in_flight[0][0].decode)
        run.drain()


@pytest.mark.parametrize(("length", "tokens"), [(30, 16), (39, 32)])
@pytest.mark.parametrize("rows", [4, 5])
def test_a_listener_waits_for_half_a_pass_unless_the_backlog_is_long(length, tokens, rows):
    """Prompts that have no row yet are a part of the backlog."""
    config = engine_config(KINDS["attention"], num_pages=60, budget=32)
    run = Simulation(dataclasses.replace(config, layout=dataclasses.replace(config.layout, num_seqs=rows)))
    listener = run.add(new_request([9], 30, OutputMode.LISTEN))
    run.step()
    for token in range(1, 5):
        run.add(new_request([token] * length, 1, OutputMode.LISTEN, call_id=token))
    (plan,) = run.step()
    assert sum(work.to_prefill for work in plan.prefill) == tokens and plan.decode[0].request is listener


@pytest.mark.parametrize(("platform", "waiting", "tokens"), [("gpu", 3, 8), ("gpu", 4, 16), ("cpu", 4, 8)])
def test_a_flood_of_prompts_gets_two_passes_for_each_step_of_a_listener(platform, waiting, tokens):
    run = Simulation(engine_config(KINDS["attention"], num_pages=60, platform=platform))
    listener = run.add(new_request([9], 30, OutputMode.LISTEN))
    run.step()
    for token in range(waiting):
        run.add(new_request([1 + token] * 32, 1, OutputMode.LISTEN, call_id=1 + token))
    (plan,) = run.step()
    assert sum(work.to_prefill for work in plan.prefill) == tokens and plan.decode[0].request is listener
    run.drain()


def test_a_grammar_gets_no_plan_before_its_last_tokens_have_come():
    run, request = Simulation(engine_config(KINDS["attention"])), new_request([5], 30)
    request.needs = request.needs._replace(automaton=object())
    run.add(request)
    assert run.scheduler.plan(overlaps=True).decode and not run.scheduler.plan(overlaps=True)
