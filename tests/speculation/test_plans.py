"""A generation's block plan is a value, and a step refuses one that would leave a write without a block."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxinfer as ji
from tests.speculation.test_mtp import start


def held(generation):
    return {name: np.asarray(group.blocks.num_held) for name, group in generation.cache.groups.items()}


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{}, {"dcp": 2, "ep": 2}], ids=["alone", "dcp2-ep2"])
def test_the_plan_is_what_the_step_allocates_and_a_larger_one_is_granted(drafting, mesh):
    model = ji.reshard(drafting, ji.make_mesh(**mesh)) if mesh else drafting
    generation = first = start(model, "mtp")
    for _ in range(3):
        before, plan = held(generation), generation.plan
        generation = ji.generation_step(model, generation)
        assert {name: (count - before[name]).tolist() for name, count in held(generation).items()} == {
            name: count.tolist() for name, count in plan.missing.items()
        }

    generous = ji.generation_step(model, first, plan=ji.plan_blocks(first.cache, 1, lookahead=16))
    ji.check_cache(generous.cache)
    assert held(generous)["full_attention"].tolist() == [-(-(n + 16) // (4 * mesh.get("dcp", 1))) for n in range(1, 9)]
    assert generous.output.tokens[:, 0].tolist() == generation.output.tokens[:, 0].tolist()


def test_plans_that_fall_short_or_overdraw(drafting):
    generation = start(drafting, "mtp")
    plan = generation.plan
    for message, edited in {
        # The third prompt's last token is at position 2, so its drafts reach into a second page of four.
        "leaves sequence 2 with 1 blocks of draft_attention, .* need 2": ji.plan_blocks(generation.cache, 1),
        "leaves sequence 0 with 0 blocks": plan.replace(status=plan.status + ji.Status.OUT_OF_BLOCKS),
        "A sequence can hold 1,": plan.replace(missing=plan.missing | {"recurrent": 2}),
        r"plan.missing\['recurrent'\]=-1": plan.replace(missing=plan.missing | {"recurrent": -1}),
        "for this cache's groups": plan.replace(missing={}),
    }.items():
        with pytest.raises(ValueError, match=message):
            ji.generation_step(drafting, generation, plan=edited)
    with pytest.raises(ValueError, match="outside jit"):
        jax.eval_shape(lambda plan: ji.generation_step(drafting, generation, plan=plan), plan)


@pytest.mark.parametrize(("name", "reason"), [("recurrent", "no token axis"), ("full_attention", "the mesh's dcp=1")])
def test_a_spec_with_the_wrong_dcp_size_is_refused(drafting, name, reason):
    cache = ji.init_cache(drafting, num_seqs=1, max_model_len=8)
    group = cache.groups[name].replace(spec=dataclasses.replace(cache.groups[name].spec, dcp_size=2))
    cache = cache.replace(groups=cache.groups | {name: group})
    for call in (
        ji.check_cache,
        lambda cache: ji.prefill(drafting, cache, [[1]]),
        jax.jit(lambda cache: ji.decode_step(drafting, cache, [1])),
    ):
        with pytest.raises(ValueError, match=f"{name}: dcp_size=2, .*{reason}"):
            call(cache)
