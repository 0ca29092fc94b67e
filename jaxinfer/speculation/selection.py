"""Turns the `drafter` and `num_speculative_tokens` options into a drafter."""

from typing import Any

import jax
import numpy as np

from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import is_integer
from jaxinfer.models.config import NO_HEAD_ON_STREAMS
from jaxinfer.models.decoder import Model
from jaxinfer.speculation.drafter import MAX_DRAFTS, Drafter
from jaxinfer.speculation.mtp import MTPDrafter
from jaxinfer.speculation.ngram import NgramDrafter

DRAFTER_NAMES = ("auto", "mtp", "ngram")


def check_num_drafts(num_drafts: Any) -> int:
    if not is_integer(num_drafts) or not 0 <= num_drafts <= MAX_DRAFTS:
        raise ValueError(f"num_speculative_tokens={quoted(num_drafts)} must be an integer from 0 to {MAX_DRAFTS}.")
    return int(num_drafts)


def select_drafter(model: Model, drafter: Any, num_drafts: Any) -> Drafter | None:
    """None if nothing is to be drafted."""
    check_num_drafts(num_drafts)
    if isinstance(drafter, Drafter):
        _check_own_drafter(drafter)
    elif not isinstance(drafter, str) or drafter not in DRAFTER_NAMES:
        raise ValueError(
            f"drafter={quoted(drafter)} must be {', '.join(map(repr, DRAFTER_NAMES))}, the folder of a trained head, "
            "or an instance of a subclass of ji.Drafter."
        )
    elif drafter == "mtp" and model.config.connection:
        raise ValueError(NO_HEAD_ON_STREAMS)
    elif drafter == "mtp" and model.mtp is None:
        raise ValueError(
            "drafter='mtp' needs an MTP head, and this model has none. Train one with jaxinfer.training.train_head, "
            "save it with save_head and pass its folder as drafter=; or use drafter='ngram'."
        )
    else:
        drafter = NgramDrafter() if drafter == "ngram" or model.mtp is None else MTPDrafter()
    return drafter if num_drafts else None


def _check_own_drafter(drafter: Drafter) -> None:
    name = type(drafter).__name__
    if type(drafter).propose is Drafter.propose and type(drafter)._draft is Drafter._draft:
        raise ValueError(f"{name} must implement propose(self, context, state).")
    for leaf in jax.tree.leaves(drafter):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise ValueError(
                f"{name} has a field that holds a {type(leaf).__name__}. Fields are arrays, unless they are declared "
                "with flax.struct.field(pytree_node=False)."
            )
    for leaf in jax.tree.leaves(jax.eval_shape(lambda drafter: drafter.init_state(3), drafter)):
        if leaf.shape[:1] != (3,):
            raise ValueError(
                f"{name}.init_state(3) has an array of shape {list(leaf.shape)}. Rows must be its first axis."
            )
