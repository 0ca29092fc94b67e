"""An untrained MTP head for a loaded model."""

import dataclasses

import jax
import numpy as np

from jaxinfer.models.decoder import Model, check_model
from jaxinfer.models.layers.moe import MoEConfig
from jaxinfer.models.spmd import placed_specs, sharding_on
from jaxinfer.models.weights import WeightSpec
from jaxinfer.sampling.params import check_seed


def attach_head(model: Model, *, seed: int = 0) -> Model:
    """Gives a model a new, untrained multi-token prediction head, in the place of any that it has.

    `ji.training.train_head` does this itself, so you need it only to start afresh or for a training loop of your own.
    The head's feed-forward layer is dense, even in a model with experts.

    Args:
        model: A `Model`. It is not changed.
        seed: Chooses the head's random weights.

    Returns:
        A `Model` that shares its other weights with `model`.

    Example:
        >>> ji.training.attach_head(model).has_mtp_head
        True
    """
    check_model(model)
    check_seed(seed)
    last = model.config.last_feed_forward
    config = model.config.with_mtp(
        last.top_k * last.size + last.shared_size * last.shared_gate if isinstance(last, MoEConfig) else last.size
    )
    rng = np.random.default_rng(seed)

    def draw(spec: WeightSpec) -> jax.Array:
        values = np.full(spec.shape, spec.random_mean, np.float32)  # a norm starts as a scale of 1, and a bias as 0
        if len(spec.shape) > 1:
            values = rng.standard_normal(spec.shape, np.float32) * (0.5 * spec.shape[-1] ** -0.5)
        return jax.device_put(values.astype(spec.dtype(model.dtype)), sharding_on(model.mesh, spec.partition))

    head = jax.tree.map(draw, placed_specs(config, model.mesh).mtp)
    # The output matrix expects the scale that the model's own last norm gives.
    head = dataclasses.replace(head, final_norm=jax.tree.map(lambda weight: weight.copy(), model.final_norm))
    return dataclasses.replace(model, mtp=head, config=config)
