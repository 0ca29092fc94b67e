"""The dp axis, and weights that come from a trainer's own mesh."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxinfer as ji
from jaxinfer.models import conversion
from tests import tiny
from tests.checkpoint_files import assert_same_model, halved

TOKENS = tiny.random_tokens(3, 12)


@pytest.mark.slow_except("llama-sizes0-0")
@pytest.mark.parametrize(
    ("name", "sizes", "drafts"), [("llama", {"dp": 2}, 0), ("qwen3_5_moe", {"dp": 2, "ep": 2, "dcp": 2}, 2)]
)
def test_generate_gives_one_devices_output(checkpoint, with_mtp, name, sizes, drafts):
    """The second rank has one real prompt, which ends long before the others."""
    model = ji.load(with_mtp() if drafts else checkpoint(name), dtype="float32")
    params = [ji.SamplingParams(n=2, max_tokens=count, temperature=count / 5, logprobs=2) for count in (9, 6, 1)]
    got, expected = (
        ji.generate(each, TOKENS, [12, 3, 7], jax.random.key(0), sampling=params, num_speculative_tokens=drafts)
        for each in (ji.reshard(model, ji.make_mesh(**sizes)), model)
    )
    assert expected.lengths.tolist() == [9, 9, 6, 6, 1, 1]
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_each_rank_does_its_share_of_the_work(checkpoint):
    def flops(model):
        calls = (ji.forward, ji.token_logprobs, lambda *each: ji.generate(*each, None, jax.random.key(0)).tokens)
        return np.array([jax.jit(call).lower(model, tokens).cost_analysis()["flops"] for call in calls])

    tokens, model = tiny.random_tokens(8, 8), ji.load(checkpoint("llama"), dtype="float32")
    assert (flops(ji.reshard(model, ji.make_mesh(dp=4))) < 0.3 * flops(model)).all()


def test_the_mesh(checkpoint):
    assert ji.make_mesh(tp=2).axis_names == ("ep", "tp", "dcp")
    model = ji.load(checkpoint("llama"), mesh=ji.make_mesh(dp=2, tp=2))
    assert "dp=2, ep=1, tp=2" in repr(model)
    with pytest.warns(UserWarning, match="every dp rank of this mesh would repeat the same work"):
        ji.LLM(model, max_model_len=16)
    with pytest.raises(ValueError, match="dp=4, ep=1, tp=4, dcp=1 needs 16 devices"):
        ji.make_mesh(dp=4, tp=4)


@pytest.mark.slow_except("AxisType.Explicit-None-2")
@pytest.mark.parametrize(("quantization", "tp"), [(None, 1), (None, 2), ("int8", 1), ("int8", 2)])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_update_weights_takes_any_sharding_on_the_devices(checkpoint, monkeypatch, kind, quantization, tp):
    def fully_sharded(weight):
        axis = next((axis for axis, size in enumerate(weight.shape) if size % 4 == 0), weight.ndim - 1)
        return jax.device_put(weight, NamedSharding(trainer, PartitionSpec(*[None] * axis, "fsdp")))

    trainer, path = jax.make_mesh((4,), ("fsdp",), (kind,), devices=jax.devices()[4:]), checkpoint("llama")
    llm = ji.LLM(path, max_model_len=16, quantization=quantization, mesh=ji.make_mesh(tp=tp) if tp > 1 else None)
    new = jax.tree.map(jax.numpy.asarray, halved(ji.load(path)))
    expected = ji.reshard(ji.quantize(new, quantization or "none"), llm.model.mesh)
    sources = jax.tree.map(fully_sharded, new), ji.reshard(new, ji.make_mesh(dp=2, ep=2))
    sources += (ji.quantize(new, quantization),) if quantization else ()
    monkeypatch.setattr(conversion, "np", None)  # which is its one way to the host
    for source in sources:
        llm.update_weights(ji.load(path))
        llm.update_weights(source)
        assert_same_model(llm.model, expected)
