"""Drafters whose every guess the test decides."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxinfer as ji
from tests.tiny import VOCAB

NO_DRAFTS = -1


class Scripted(ji.Drafter):
    """Knows what some prompts lead to. At its n-th call for a row, its first `right[n]` drafts are right.

    The rest are wrong, or missing where `right[n]` is NO_DRAFTS. Both fields are arrays, so scripts share a program.
    """

    sequences: jax.Array
    right: jax.Array

    def init_state(self, num_rows):
        return jnp.zeros(num_rows, jnp.int32)

    def propose(self, context, calls):
        width, count = min(self.sequences.shape[1], context.tokens.shape[1]), context.num_speculative_tokens
        same = context.tokens[:, None, :width] == self.sequences[:, :width]
        known = (same | (jnp.arange(width) >= context.lengths[:, None, None])).all(axis=2).argmax(axis=1)
        truth = self.sequences.at[known[:, None], context.lengths[:, None] + jnp.arange(count)].get(mode="clip")
        right = self.right[calls % len(self.right)][:, None]
        drafts = jnp.where(jnp.arange(count) < right, truth, (truth + 1) % VOCAB)
        return jnp.where(right == NO_DRAFTS, -1, drafts), calls + 1


def scripted(sequences, right):
    return Scripted(np.asarray(sequences), np.resize(np.array(right, np.int32), 24))


def expected_counts(right, count, new_tokens):
    """Drafted and accepted by position, for a row that runs to its limit. The first step has no drafts."""
    drafted, accepted, made = np.zeros(count, int), np.zeros(count, int), 1
    for hits in np.resize(np.resize(right, 24), new_tokens):
        if made == new_tokens:
            break
        offered = 0 if hits == NO_DRAFTS else min(count, new_tokens - made - 1)
        taken = min(offered, max(hits, 0))
        drafted[:offered] += 1
        accepted[:taken] += 1
        made += taken + 1
    return drafted.tolist(), accepted.tolist()
