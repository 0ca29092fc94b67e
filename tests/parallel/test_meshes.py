"""Every mesh gives the results of one device, and really is sharded."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxinfer as ji
from tests.tiny import CONFIGS, assert_close, random_tokens

TOKENS, LENGTHS = random_tokens(3, 70), np.array([70, 1, 21])
SAMPLING = [ji.SamplingParams(temperature=0), ji.SamplingParams(seed=1, top_k=5), ji.SamplingParams(temperature=0)]
KEY = jax.random.key(0)
ALL_THREE = {"ep": 2, "tp": 2, "dcp": 2}


def complete(model, **options):
    return ji.generate(model, TOKENS, LENGTHS, KEY, max_new_tokens=24, sampling=SAMPLING, **options)


def assert_same_output(got, expected):
    assert got.tokens.tolist() == expected.tokens.tolist()
    assert got.tokens_per_expert.tolist() == expected.tokens_per_expert.tolist()
    np.testing.assert_allclose(got.logprobs, expected.logprobs, atol=1e-4)


@pytest.mark.slow_except("{'ep': 2, 'tp': 2, 'dcp': 2}")
@pytest.mark.parametrize("sizes", [{"dcp": 2}, {"dcp": 4}, {"ep": 2}, {"ep": 4}, {"tp": 2}, ALL_THREE], ids=str)
def test_logits_and_tokens_of_one_device(moe, sharded, sizes):
    model = sharded(**sizes)
    assert_close(ji.forward(model, TOKENS), ji.forward(moe, TOKENS))
    assert_same_output(complete(model, page_size=8, dcp_interleave=2), complete(moe))


@pytest.mark.slow
def test_a_key_that_is_committed_to_one_device(moe, sharded):
    model, options = sharded(tp=2), {"max_new_tokens": 4, "sampling": ji.SamplingParams()}
    committed = ji.generate(model, TOKENS, LENGTHS, jax.device_put(KEY, jax.devices()[-1]), **options)
    assert committed.tokens.tolist() == ji.generate(moe, TOKENS, LENGTHS, KEY, **options).tokens.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("llama3-rope", {"tp": 2, "dcp": 3}),  # biases, and six heads that the whole mesh divides
        ("granitemoe", {"ep": 2, "dcp": 4}),  # heads that dcp does not divide
        ("qwen3_5_moe", {"ep": 4, "tp": 2}),  # the axis that divides the key heads is not the first
        ("qwen3_next", {"tp": 6}),  # three devices to a key head, and no axis that divides the key heads
    ],
)
def test_other_families_and_awkward_head_counts(checkpoint, sharded, name, sizes):
    model = sharded(name, **sizes)
    cache, first = ji.prefill(model, ji.init_cache(model, num_seqs=3, max_model_len=70), TOKENS[:, :9])
    _, second = ji.decode_step(model, cache, TOKENS[:, 9])
    expected = ji.forward(ji.load(checkpoint(name), dtype="float32"), TOKENS[:, :10])[:, 8:]
    assert_close(np.stack([first.logits, second.logits], axis=1), expected)


@pytest.mark.slow
def test_a_split_vocabulary_and_gradients():
    whole = ji.random_model(CONFIGS["qwen3_5_moe"] | {"vocab_size": 216}, dtype="float32")
    whole = jax.tree.map(lambda x: x * 6 if x.ndim > 1 else x, whole)
    mesh = ji.make_mesh(**ALL_THREE)
    model = ji.reshard(whole, mesh)
    assert model.embedding.addressable_shards[0].data.shape == (27, 48)

    loss = jax.jit(jax.value_and_grad(lambda model: ji.token_logprobs(model, TOKENS[:, :20]).sum()))
    (value, gradients), (expected_value, expected) = loss(model), loss(whole)
    assert value == pytest.approx(float(expected_value), rel=1e-5)
    expected = ji.LLM(expected, mesh=mesh).model
    jax.tree.map(lambda got, expected: assert_close(np.ravel(got), np.ravel(expected)), gradients, expected)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_users_own_mesh_in_context(moe, checkpoint, axis_type):
    expected = complete(moe)
    mesh = jax.make_mesh((2, 2), ("dcp", "ep"), axis_types=(axis_type,) * 2)
    with jax.set_mesh(mesh):
        model = ji.load(checkpoint("qwen3_5_moe"), dtype="float32", mesh=mesh)
        assert_same_output(jax.jit(complete)(model), expected)
        cache = ji.init_cache(model, num_seqs=3, max_model_len=80)
        cache, output = ji.decode_step(model, cache, jnp.asarray(TOKENS[:, 0]))
        assert np.argsort(-np.asarray(output.logits)[1]).tolist().index(expected.tokens.tolist()[1][0]) < 5
        assert not np.any(ji.plan_blocks(cache, 1).status)
        ji.check_cache(ji.release_sequences(cache, [True, False, True]))
        (completion,) = ji.LLM(model, max_model_len=96).generate(
            TOKENS[2, :21], ji.SamplingParams(temperature=0, max_tokens=24)
        )
    assert completion.token_ids == expected.tokens.tolist()[2]


@pytest.mark.slow
def test_llm_with_preemption_and_a_small_dispatch_capacity(moe, checkpoint, no_compilation):
    sizes = {"max_model_len": 96, "max_num_seqs": 4, "page_size": 4, "num_pages": 13, "dcp_interleave": 2}
    llm = ji.LLM(checkpoint("qwen3_5_moe"), mesh=ji.make_mesh(**ALL_THREE), max_dispatch_tokens_per_rank=3, **sizes)
    prompts = [row[:length] for row, length in zip(TOKENS, LENGTHS, strict=True)]
    params = [ji.SamplingParams(**vars(each) | {"max_tokens": 24}) for each in SAMPLING]
    assert [each.token_ids for each in llm.generate(prompts, params)] == complete(moe).tokens.tolist()
    with no_compilation():
        llm.generate(prompts, ji.SamplingParams(top_p=0.5, max_tokens=24))


def device_share(tree):
    leaves = jax.tree.leaves(tree)
    return max(sum(leaf.addressable_shards[i].data.nbytes for leaf in leaves) for i in range(len(leaves[0].devices())))


@pytest.mark.parametrize(
    ("sizes", "pages", "experts"), [({"dcp": 4}, 4, 4), ({"ep": 4}, 2, 4), (ALL_THREE, 4, 8)], ids=str
)
def test_each_device_holds_only_its_share(moe, sharded, sizes, pages, experts):
    def shares(model):
        groups = ji.init_cache(model, num_seqs=2, max_model_len=512).groups
        mixtures = [(layer.feed_forward.gate_up, layer.feed_forward.down) for layer in model.layers]
        states = [pool["states"] for pool in groups["recurrent"].pools.values()]
        return np.array([device_share(tree) for tree in (groups["full_attention"].pools, mixtures, states)])

    model = sharded(**sizes)
    assert (shares(moe) / shares(model)).tolist() == [pages, experts, model.mesh.size]


def collectives(model, **sizes):
    """Each collective of the compiled decode step, with the number of elements in its result."""
    cache = ji.init_cache(model, num_seqs=2, **sizes)
    text = jax.jit(ji.decode_step, donate_argnums=1).lower(model, cache, TOKENS[:2, 0]).compile().as_text()
    found = re.findall(
        r"= (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\(", text
    )
    return sorted(
        (kind, sum(int(np.prod(eval(shape))) for shape in re.findall(r"\[[\d,]*\]", result))) for result, kind in found
    )


def test_collectives_carry_neither_cache_nor_weights(sharded):
    model = sharded(**ALL_THREE)
    small = collectives(model, max_model_len=64)
    assert small == collectives(model, max_model_len=512, num_pages=500)
    assert {kind for kind, _ in small} == {"all-gather", "all-reduce", "all-to-all", "reduce-scatter"}
    smallest_matrix = min(leaf.size for leaf in jax.tree.leaves(model) if leaf.ndim > 1 and min(leaf.shape) > 1)
    assert max(size for _, size in small) < smallest_matrix


def test_bad_meshes_give_values_that_would_work(moe, sharded, no_compilation):
    model = sharded(ep=2)
    with no_compilation():
        for message, call in {
            "needs 16 devices, and there are 8.*jax_num_cpu_devices": lambda: ji.make_mesh(ep=4, dcp=4),
            "different JAX devices": lambda: ji.make_mesh(devices="cpu"),
            "outside jit": lambda: jax.eval_shape(lambda model: ji.reshard(model, None), model),
            "tp=0": lambda: ji.make_mesh(tp=0),
            "ep=3 does not divide the 8 experts. ep can be 1, 2, 4, 8": lambda: sharded(ep=3),
            "an axis 'data'": lambda: ji.LLM(moe, mesh=jax.make_mesh((2,), ("data",))),
            "dcp_interleave=3 does not divide page_size=8. It can be 1, 2, 4, 8": lambda: ji.LLM(
                model, page_size=8, dcp_interleave=3
            ),
            "max_dispatch_tokens_per_rank=0 must be an integer of at least 1": lambda: ji.LLM(
                model, max_dispatch_tokens_per_rank=0
            ),
            "Raise it to 3, or decode at most 4": lambda: ji.LLM(model, max_num_seqs=5, max_dispatch_tokens_per_rank=2),
            "Raise it to 2, or decode at most 2": lambda: complete(model, max_dispatch_tokens_per_rank=1),
        }.items():
            with pytest.raises(ValueError, match=message):
                call()
