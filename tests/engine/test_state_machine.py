"""Random arrivals, shared prefixes and aborts, in a pool that is too small. JAXINFER_EXAMPLES=500 runs more."""

import os

import jax
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import jaxinfer as ji
from tests.engine.audit import LENGTH, assert_snapshots_are_states, audit, drain, solo
from tests.tiny import random_tokens

EXAMPLES = int(os.environ.get("JAXINFER_EXAMPLES", "6"))
STEMS = random_tokens(2, 40).tolist()


def machine(build, model, totals):
    class Engine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.llm, self.expected, self.texts = build(), {}, list(STEMS)

        @rule(
            source=st.integers(0, 50),
            shared=st.sampled_from([0, 3, 4, 8, 13, 24, 25, LENGTH - 6]),
            tail=st.lists(st.integers(3, 5), max_size=4),
            new=st.sampled_from([1, 2, 9, 30, None]),
            temperature=st.sampled_from([0, 4]),
            n=st.sampled_from([1, 3]),
        )
        def arrive(self, source, shared, tail, new, temperature, n):
            prompt = self.texts[source % len(self.texts)][:shared] + tail or [7]
            params = ji.SamplingParams(temperature=temperature, seed=source, max_tokens=new, n=n, stop_token_ids=[1])
            request = self.llm.add_request(prompt, params)
            for sample, tokens in enumerate(solo(model, prompt, params)):
                self.expected[request, sample] = tokens
            self.texts += [prompt, prompt + tokens]

        @precondition(lambda self: self.expected)
        @rule(count=st.integers(1, 6))
        def step(self, count):
            for _ in range(count):
                before, changed = self.work_done(), self.llm.step()
                assert changed or self.work_done() != before or not self.expected
                self.check(changed)
                audit(self.llm)

        @precondition(lambda self: self.expected)
        @rule(which=st.integers(0, 20))
        def abort(self, which):
            request, _ = list(self.expected)[which % len(self.expected)]
            self.check(self.llm.abort(request))

        @invariant()
        def conserved(self):
            audit(self.llm)

        def teardown(self):
            self.check(drain(self.llm).values())
            stats = self.llm.stats()
            assert not self.expected and not any(use.in_use for use in stats.pools.values())
            if self.llm.model.mesh is None and "recurrent" in stats.pools:
                assert_snapshots_are_states(self.llm, model)
            totals.append((stats.num_cached_tokens, stats.num_preemptions, sum(stats.drafted_by_position)))

        def work_done(self):
            return {request: running.cached for request, running in self.llm._engine.core.scheduler.running.items()}

        def check(self, completions):
            for each in completions:
                key = each.request_id, each.sample_index
                expected = self.expected.pop(key) if each.finish_reason else self.expected[key]
                whole = each.finish_reason in ("stop", "length")
                assert each.token_ids == (expected if whole else expected[: len(each.token_ids)])

    return Engine


@pytest.mark.slow_except("hybrid")
@pytest.mark.parametrize("kind", ["hybrid", "hybrid on a mesh", "attention only"])
def test_every_request_equals_its_solo_reference(engine, drafting, attention_only, kind):
    if "mesh" in kind and jax.device_count() < 4:
        pytest.skip("needs four devices")
    model, totals = drafting if "hybrid" in kind else attention_only, []
    options = {"mesh": ji.make_mesh(dcp=2, ep=2), "num_pages": 12} if "mesh" in kind else {}
    placed = engine(model, **options).model
    quick = settings(
        max_examples=EXAMPLES,
        stateful_step_count=25,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(machine(lambda: engine(placed, **options), model, totals)), settings=quick)
    assert all(map(sum, zip(*totals, strict=True)))  # there were hits, preemptions and drafts
