"""`train_head`: the model stays frozen, and its MTP head learns to guess the model's next hidden states."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxinfer.core.interrupts import interruptible
from jaxinfer.core.limits import MAX_EPOCHS
from jaxinfer.core.progress import ProgressBar, shows_bar
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import check_count
from jaxinfer.models.conversion import with_wide_head
from jaxinfer.models.decoder import Model, check_model
from jaxinfer.models.layers.mtp import MTPHead
from jaxinfer.models.sequences import Sequences
from jaxinfer.models.spmd import check_one_host, model_devices, on_mesh
from jaxinfer.sampling.params import SamplingParams, check_seed
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.training.batches import Batch, make_batches
from jaxinfer.training.examples import DEFAULT_SAMPLING, gather_examples
from jaxinfer.training.loss import distillation_loss, draw_candidates
from jaxinfer.training.new_head import attach_head
from jaxinfer.training.unrolled import check_draft_steps

KEPT_STATE_BYTES = 2**32  # of hidden states on the host; the rest are computed again in each epoch

_hidden_states = jax.jit(on_mesh(lambda model, tokens: Sequences(tokens).run(model)))


@interruptible
def train_head(
    model: Model,
    *,
    texts: Any = None,
    prompts: Any = None,
    tokenizer: Tokenizer | None = None,
    sampling: SamplingParams = DEFAULT_SAMPLING,
    draft_steps: int = 3,
    epochs: int = 3,
    learning_rate: float = 2e-3,
    max_length: int = 512,
    batch_tokens: int = 1024,
    seed: int = 0,
    progress: bool | None = None,
) -> Model:
    """Trains a multi-token prediction (MTP) head, which drafts for speculative decoding. The model stays frozen.

    The head has one layer, and is distilled from the model's own logits and hidden states. It learns from `texts`, from
    what the model makes of `prompts`, or from both.

    Args:
        model: A `Model` on one host. If it has a head, that is trained further, and otherwise it gets a new one.
        texts: A list of strings, or of lists of token ids, to learn from as they are.
        prompts: A list of the same kind. The model continues each, and the head learns from the continuations.
        tokenizer: The `Tokenizer` for strings. The default is the one that the model was loaded with.
        sampling: The `SamplingParams` with which `prompts` are continued. They must set `max_tokens`.
        draft_steps: How many drafts in a row are trained from each position, each fed by the one before. It is from 1
            to 8.
        epochs: The number of passes over the examples.
        learning_rate: The peak of the schedule, which warms up and then decays.
        max_length: Longer examples are split into pieces of this many tokens.
        batch_tokens: About how many tokens go into one update.
        seed: Chooses a new head's weights, the continuations and the order of the batches.
        progress: Whether to show a progress bar. By default there is one in a terminal or a notebook.

    Returns:
        The `Model` with the trained head.

    Raises:
        ValueError: There is nothing to learn from, or the loss stopped being finite.

    Example:
        >>> trained = ji.training.train_head(model, texts=["Use far more text than this."], draft_steps=1)
        >>> trained.has_mtp_head
        True
    """
    check_model(model)
    check_one_host(model.mesh, "train_head runs")
    check_seed(seed)
    steps, epochs = check_draft_steps(draft_steps), check_count("epochs", epochs, maximum=MAX_EPOCHS)
    if isinstance(learning_rate, bool) or not (
        isinstance(learning_rate, numbers.Real) and 0 < learning_rate < math.inf
    ):
        raise ValueError(f"learning_rate={quoted(learning_rate)} must be a positive number.")
    max_length = min(check_count("max_length", max_length, minimum=steps + 1), model.config.max_model_len)
    check_count("batch_tokens", batch_tokens)
    if model.mtp is None:
        model = attach_head(model, seed=seed)
    model = with_wide_head(model)

    rng = np.random.default_rng(seed)
    examples = gather_examples(model, texts, prompts, tokenizer, sampling, seed, progress)
    batches = make_batches(examples, max_length, batch_tokens, rng)
    if not batches:
        raise ValueError("There is nothing to learn from: give texts of at least two tokens, or prompts.")
    counts = np.bincount(
        np.concatenate([each.tokens[each.scored] for each in batches]), minlength=model.config.vocab_size
    )

    # The optimiser works on whole f32 matrices on one device, whatever the model's dtype and mesh.
    whole = functools.partial(jax.device_put, device=model_devices(model)[0])
    weights = jax.tree.map(lambda weight: whole(np.asarray(weight, np.float32)), model.mtp)
    total = epochs * len(batches)
    optimiser = _optimiser(float(learning_rate), total)
    state = optimiser.init(weights)

    @jax.jit
    def update(weights: MTPHead, state: Any, gradients: MTPHead) -> tuple[MTPHead, Any]:
        changes, state = optimiser.update(jax.tree.map(lambda x: x.astype(jnp.float32), gradients), state, weights)
        return optax.apply_updates(weights, changes), state

    with ProgressBar(_visits(model, batches, epochs, rng), "Training", total, disable=not shows_bar(progress)) as bar:
        for batch, hidden in bar:
            candidates = draw_candidates(batch.tokens, counts, rng)
            (loss, agreement), gradients = _gradients(
                model, batch.tokens, hidden, batch.scored, candidates, steps=steps
            )
            if not math.isfinite(loss):
                raise ValueError(f"The loss became {float(loss)}. Lower learning_rate, or load the model in float32.")
            weights, state = update(weights, state, whole(gradients))
            model = dataclasses.replace(model, mtp=jax.tree.map(_placed_like, weights, model.mtp))
            bar.set_postfix(loss=f"{float(loss):.2f}", first_draft=f"{float(agreement):.0%}", refresh=False)
    return model


def _optimiser(learning_rate: float, total_steps: int) -> optax.GradientTransformation:
    """Muon, which learns more than Adam from the little text that a head is given."""
    schedule = optax.warmup_cosine_decay_schedule(0.1 * learning_rate, learning_rate, total_steps // 20, total_steps)
    muon = optax.contrib.muon(schedule, beta=0.9, weight_decay=0.1, consistent_rms=0.2)
    return optax.chain(optax.clip_by_global_norm(1.0), muon)


def _visits(model: Model, batches: list[Batch], epochs: int, rng: np.random.Generator) -> Iterator[tuple[Batch, Any]]:
    """Each batch with the model's hidden states, in a new order for each epoch."""
    kept: dict[int, np.ndarray] = {}
    spare = KEPT_STATE_BYTES
    for index in np.concatenate([rng.permutation(len(batches)) for _ in range(epochs)]).tolist():
        hidden = kept[index] if index in kept else np.asarray(_hidden_states(model, batches[index].tokens))
        if index not in kept and hidden.nbytes <= spare:
            kept[index], spare = hidden, spare - hidden.nbytes
        yield batches[index], hidden


@functools.partial(jax.jit, static_argnames="steps")
def _gradients(model: Model, *batch: jax.Array, steps: int) -> tuple[tuple[jax.Array, jax.Array], MTPHead]:
    def loss(head: MTPHead | None) -> tuple[jax.Array, jax.Array]:
        return distillation_loss(dataclasses.replace(model, mtp=head), *batch, steps=steps)

    return jax.value_and_grad(loss, has_aux=True)(model.mtp)


def _placed_like(weight: jax.Array, old: jax.Array) -> jax.Array:
    if len(old.sharding.device_set) == 1 and not old.committed:  # a committed leaf would compile the programs anew
        return jax.device_put(np.asarray(weight.astype(old.dtype)))
    return jax.device_put(weight.astype(old.dtype), old.sharding)
