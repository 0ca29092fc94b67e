"""Hidden states, attention, experts' choices, embeddings as input and hooks, against transformers."""

import jax
import numpy as np
import pytest
import torch
from jax.tree_util import Partial

import jaxinfer as ji
from tests import tiny

TOKENS = tiny.random_tokens(3, 12)
IDS = torch.tensor(TOKENS).long()
VECTOR = np.random.default_rng(0).normal(size=48).astype(np.float32)
GREEDY = ji.SamplingParams(temperature=0, max_tokens=8)


def steer(vector, layer, hidden, positions):
    return hidden + vector * (positions[..., None] >= 2) if layer == 0 else hidden


def steered(path, vector):
    """With no cache, so that a column is a position."""
    reference = tiny.Reference(path, use_cache=False)
    reference.model.generation_config.use_cache = False
    reference.model.model.layers[0].register_forward_hook(
        lambda module, inputs, output: output + torch.tensor(vector) * (torch.arange(output.shape[1]) >= 2)[:, None]
    )
    return reference


@pytest.mark.slow_except("qwen3_5_moe-sizes1", "granite_hybrid-sizes2")
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        *((name, {}) for name in ("llama", "qwen3_5_moe", "granite_hybrid")),
        ("qwen3_5_moe", {"dp": 2, "ep": 2, "dcp": 2}),
        ("granite_hybrid", {"dp": 2, "tp": 2}),
        ("qwen3_moe", {"tp": 2, "dcp": 3}),
    ],
)
def test_what_is_inside_is_what_transformers_has(checkpoint, name, sizes):
    model = ji.load(checkpoint(name), dtype="float32", mesh=ji.make_mesh(**sizes) if sizes else None)
    reference, routed = tiny.Reference(checkpoint(name), attn_implementation="eager").model, []
    for module in reference.modules():
        if type(module).__name__.endswith("TopKRouter"):
            module.register_forward_hook(lambda module, inputs, output: routed.append(output[1:]))
    with torch.no_grad():
        expected = reference(IDS, output_hidden_states=True, output_attentions=True)
    tiny.assert_close(ji.hidden_states(model, TOKENS), np.stack(expected.hidden_states))
    tiny.assert_close(ji.attention_probs(model, TOKENS), np.stack([x for x in expected.attentions if x is not None]))
    if "moe" in name:
        ids, weights = ji.expert_choices(model, TOKENS)
        np.testing.assert_array_equal(ids, np.stack([each[1] for each in routed]).reshape(-1, 3, 12, 3))
        tiny.assert_close(weights, np.stack([each[0] for each in routed]).reshape(-1, 3, 12, 3))


def test_a_choice_of_layers(hybrid, checkpoint):
    whole = np.asarray(ji.hidden_states(hybrid, TOKENS))
    tiny.assert_close(ji.hidden_states(hybrid, TOKENS, layers=[-1, 1]), whole[[3, 1]])
    for call, layers, message in [
        (ji.hidden_states, [4], "Layer 4 is out of range: it must be from -4 to 3"),
        (ji.hidden_states, 1, "must be a list of integers"),
        (ji.attention_probs, [0], "Layer 0 has no full attention. These do: 1"),
        (ji.expert_choices, None, "no layer with experts"),
    ]:
        with pytest.raises(ji.RequestError, match=message):
            call(hybrid, TOKENS, layers=layers)
    ids, weights = ji.expert_choices(ji.load(checkpoint("qwen3_moe")), [[1, 2], [3]])
    assert ids[0, 1, 1].tolist() == [-1] * 3 and not weights[0, 1, 1].any() and (ids[0, :, 0] >= 0).all()


def test_embeddings_as_the_input_and_their_gradient(checkpoint):
    model, reference = ji.load(path := checkpoint("granitemoe"), dtype="float32"), tiny.Reference(path).model
    embeddings = np.random.default_rng(0).normal(size=(3, 12, 48)).astype(np.float32)
    expected = reference(inputs_embeds=(leaf := torch.tensor(embeddings, requires_grad=True)), labels=IDS)
    expected.loss.backward()
    tiny.assert_close(ji.forward(model, inputs_embeds=embeddings), expected.logits.detach())
    gradient = jax.grad(lambda x: -ji.token_logprobs(model, TOKENS, inputs_embeds=x)[:, 1:].mean())(embeddings)
    tiny.assert_close(np.ravel(gradient), leaf.grad.ravel())


def test_a_hook_steers_as_in_transformers_and_a_new_vector_compiles_nothing(checkpoint, no_compilation):
    def run(vector):
        hooks = Partial(steer, vector)
        generated = ji.generate(model, TOKENS[:1], None, key, max_new_tokens=8, hooks=hooks)
        return ji.forward(model, TOKENS, hooks=hooks), generated.tokens, llm.generate(TOKENS[0], GREEDY)[0]

    model, key = ji.load(path := checkpoint("granite_hybrid"), dtype="float32"), jax.random.key(0)
    llm = ji.LLM(model, max_model_len=32, page_size=4, hooks=Partial(steer, -VECTOR))
    first = run(-VECTOR)
    with no_compilation():
        llm.update_hooks(Partial(steer, VECTOR))
        second = run(VECTOR)
    assert first[2].token_ids != second[2].token_ids and second[2].num_cached_tokens == 0
    for vector, (logits, tokens, completion) in ((-VECTOR, first), (VECTOR, second)):
        reference = steered(path, vector)
        tiny.assert_close(logits, reference.logits(TOKENS))
        assert tokens[0].tolist() == completion.token_ids == reference.greedy(TOKENS[0], 8)


@pytest.mark.slow
def test_hooks_with_drafts_a_prefix_hit_and_a_mesh(with_mtp):
    expected = steered(with_mtp(), VECTOR).greedy(TOKENS[0], 8)
    options = {"num_speculative_tokens": 2, "page_size": 4, "hooks": Partial(steer, VECTOR)}
    llm = ji.LLM(with_mtp(), mesh=ji.make_mesh(ep=2, dcp=2), max_model_len=32, **options)
    first, again = (llm.generate(TOKENS[0], GREEDY)[0] for _ in range(2))
    assert first.token_ids == again.token_ids == expected and again.num_cached_tokens == 11
    generation = ji.start_generation(llm.model, TOKENS[:1], None, jax.random.key(0), max_new_tokens=8, **options)
    while generation.running.any():
        generation = ji.generation_step(llm.model, generation)
    assert generation.output.tokens.tolist() == [expected]


@pytest.mark.parametrize("call", [ji.token_logprobs, ji.forward])
def test_a_hook_sees_the_callers_shape_and_where_it_is_padded(checkpoint, call):
    def note(layer, hidden, positions):
        jax.debug.callback(lambda each: seen.append(each.tolist()), positions)
        return hidden

    seen = []
    call(ji.load(checkpoint("llama")), [[1, 2, 3], [4]], hooks=note).block_until_ready()
    assert seen == [[[0, 1, 2], [0, -1, -1]]] * 2


def test_a_steering_vector_has_a_gradient(checkpoint):
    model, reference = ji.load(path := checkpoint("llama"), dtype="float32"), tiny.Reference(path).model
    leaf = torch.tensor(VECTOR, requires_grad=True)
    reference.model.layers[0].register_forward_hook(lambda *each: each[2] + leaf * (torch.arange(12) >= 2)[:, None])
    reference(IDS, labels=IDS).loss.backward()
    gradient = jax.grad(lambda x: -ji.token_logprobs(model, TOKENS, hooks=Partial(steer, x))[:, 1:].mean())(VECTOR)
    tiny.assert_close(gradient, leaf.grad)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        (
            lambda layer, hidden, _: hidden[:, :1] if layer == 1 else hidden,
            r"after layer 1, and returned shape \[\d, 1, 48",
        ),
        (lambda *_: None, "after layer 0, and returned None"),
        ({0: steer}, "must be a function of"),
        (type("Steering", (), {"__call__": lambda *each: each[2]})(), "an object that is no pytree"),
    ],
)
def test_bad_hooks_are_named(hybrid, hooks, message):
    for call in (lambda: ji.forward(hybrid, TOKENS, hooks=hooks), lambda: ji.LLM(hybrid, hooks=hooks)):
        with pytest.raises(ji.RequestError, match=message):
            call()
