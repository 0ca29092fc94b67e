"""How far the head's guesses are from the frozen model."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.models.decoder import Model
from jaxinfer.models.layers.linear import embed
from jaxinfer.models.spmd import on_mesh
from jaxinfer.training.unrolled import unroll_head
from kernels_pallas.numerics import project

CANDIDATES = 4096  # logits per position; the whole vocabulary would cost several times the head itself
STEP_DECAY = 0.6  # a draft matters only if those before it are accepted
STATE_WEIGHT = 10.0


def draw_candidates(tokens: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The ids that the loss compares: a batch's own, and a draw of the others that favours the frequent ones."""
    priority = np.log(counts + 0.1) + rng.gumbel(size=len(counts))
    priority[tokens] = np.inf
    return np.argsort(-priority)[:CANDIDATES].astype(np.int32)


@on_mesh
def distillation_loss(
    model: Model,
    tokens: Int[Array, "batch length"],
    hidden: Float[Array, "batch length hidden"],
    scored: Bool[Array, "batch length"],
    candidates: Int[Array, " candidates"],
    *,
    steps: int,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Returns the loss, and how often the first draft's best candidate is the model's.

    The loss is the divergence between their distributions over the candidates, plus the relative error of the guessed
    hidden state, which also holds the other logits in place.
    """
    output_rows = embed(model._lm_head.matrices[0], candidates, model.vocab)

    def log_probabilities(states: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(model.config.multipliers.of_logits(project(states, output_rows)))

    targets, states = log_probabilities(hidden), hidden.astype(jnp.float32)
    losses, agreements = [], []
    for ahead, guess in enumerate(unroll_head(model, tokens, hidden, steps), start=1):
        guess, target, state, counted = guess[:, :-ahead], targets[:, ahead:], states[:, ahead:], scored[:, ahead:]
        shares = counted / jnp.maximum(counted.sum(), 1)
        guessed = log_probabilities(guess)
        divergence = (jnp.exp(target) * (target - guessed)).sum(axis=-1)
        error = jnp.square(guess - state).sum(axis=-1) / (jnp.square(state).sum(axis=-1) + 1e-6)
        losses.append(STEP_DECAY ** (ahead - 1) * (shares * (divergence + STATE_WEIGHT * error)).sum())
        agreements.append((shares * (guessed.argmax(axis=-1) == target.argmax(axis=-1))).sum())
    return jnp.stack(losses).sum(), agreements[0]
