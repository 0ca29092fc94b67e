"""Weights by their published names."""

import jax
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import AxisType

import jaxinfer as ji
from tests import tiny
from tests.checkpoint_files import assert_same_model, halved

TOKENS = tiny.random_tokens(2, 12)
KEYS, HEAD, EMBEDDING = "model.layers.1.self_attn.k_proj.weight", "lm_head.weight", "model.embed_tokens.weight"


@pytest.mark.slow_except("qwen3_next-None", "granite_hybrid-AxisType.Explicit")
@pytest.mark.parametrize("kind", [None, AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("name", ["qwen2", "qwen3_next", "granite_hybrid", "granitemoe"])
def test_they_are_the_tensors_of_a_saved_checkpoint(checkpoint, tmp_path, name, kind):
    mesh = kind and jax.make_mesh((2,), ("tp",), (kind,))
    model = ji.load(checkpoint(name), dtype="float32", mesh=mesh)
    ji.save(halved(model), tmp_path)
    saved = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert_same_model(ji.state_dict(model), {name: 2 * tensor for name, tensor in saved.items()})
    replaced = ji.replace_weights(model, saved)
    assert_same_model(replaced, halved(model))
    for new, old in zip(jax.tree.leaves(replaced), jax.tree.leaves(model), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)


def test_one_tensor_of_a_fused_weight_and_its_gradient(checkpoint):
    model, reference = ji.load(path := checkpoint("qwen3"), dtype="float32"), tiny.Reference(path)
    parameter, ids = reference.model.get_parameter(KEYS), reference.torch.tensor(TOKENS).long()
    parameter.data = parameter.data.flip(0)
    reference.model(ids, labels=ids).loss.backward()
    new = ji.state_dict(model, [KEYS])[KEYS][::-1]
    replaced = ji.replace_weights(model, {KEYS.replace("model.", "model.language_model."): new})
    tiny.assert_close(ji.forward(replaced, TOKENS), reference.logits(TOKENS))
    assert replaced.embedding is model.embedding
    loss = jax.jit(jax.grad(lambda x: -ji.token_logprobs(ji.replace_weights(model, x), TOKENS)[:, 1:].mean()))
    tiny.assert_close(np.ravel(loss({KEYS: new})[KEYS]), parameter.grad.ravel())


def test_a_tied_model(checkpoint):
    model = ji.load(checkpoint("llama"), dtype="float32")
    table = 2 * np.asarray(model.embedding)
    assert HEAD not in ji.state_dict(model) and (ji.state_dict(model, [HEAD])[HEAD] == model.embedding).all()
    assert_same_model(ji.replace_weights(model, {EMBEDDING: table}), model.replace(embedding=table))
    tiny.assert_close(ji.forward(ji.replace_weights(model, {HEAD: table}), TOKENS), 2 * ji.forward(model, TOKENS))
    got = ji.replace_weights(ji.quantize(model, "int8"), {EMBEDDING: table})
    assert_same_model(got, ji.quantize(model.replace(embedding=table), "int8"))


def test_only_the_new_rows_of_a_quantized_weight_are_rounded(checkpoint):
    model = ji.load(checkpoint("qwen3"), dtype="float32")
    new = {KEYS: np.random.default_rng(0).normal(size=(32, 48)).astype(np.float32)}
    expected = ji.quantize(ji.replace_weights(model, new), "int4")
    assert_same_model(ji.replace_weights(ji.quantize(model, "int4"), new), expected)
    assert_same_model(ji.state_dict(expected), ji.state_dict(ji.quantize(expected, "none")))


def test_bad_names_and_tensors_are_named(hybrid):
    for tensors, message in [
        ({"k_proj": np.zeros(1)}, "no tensor 'k_proj'"),
        ({KEYS: np.zeros((48, 64))}, r"k_proj.weight has shape \[48, 64\], and this model's has \[64, 48\]"),
        ({KEYS: np.zeros((64, 48), int)}, "array of floats"),
        ([KEYS], "Expected a dict"),
    ]:
        with pytest.raises(ji.RequestError, match=message):
            ji.replace_weights(hybrid, tensors)
    with pytest.raises(ji.RequestError, match="must be a list of strings"):
        ji.state_dict(hybrid, KEYS)
