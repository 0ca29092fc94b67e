import jax
import numpy as np

import jaxinfer as ji


def trained(model, seed=0, rank=4, **options):
    """With no factor of zeros, so that it changes the model."""
    rng = np.random.default_rng(seed)
    adapter = ji.init_lora(model, rank=rank, alpha=rank, **options)
    return jax.tree.map(lambda factor: rng.normal(0, 0.15, factor.shape).astype(np.float32), adapter)
