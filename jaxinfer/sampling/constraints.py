"""Biases, and the tokens that a row may not choose. They are arrays, so other values compile nothing."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxinfer.models.buckets import power_of_two
from jaxinfer.sampling.automata import START, Automata, Automaton, first_state

_NONE = -1
_SMALLEST = 16  # entries in a padded list


@dataclasses.dataclass(frozen=True, eq=False)
class Constraint:
    """One row's constraints, on the host and in token ids."""

    min_tokens: int = 0
    bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    mask: UInt32[np.ndarray, " words"] | None = None  # see `bit_mask`
    bad_words: Sequence[Sequence[int]] = ()
    automaton: Automaton | None = None
    state: int = START
    markers: tuple[int, int] = (_NONE, _NONE)  # the tokens that open and close reasoning
    is_for_one_token: bool = False  # whether the host must see that token before it can give the next mask
    largest_id: int = 0


class Widths(NamedTuple):
    """The widths of the arrays in Constraints. A width of 0 leaves its part out of the program."""

    biases: int = 0
    mask: int = 0
    bad_words: int = 0
    bad_word: int = 0

    def fitting(self, each: Sequence[Constraint]) -> "Widths":
        """These, or as much wider as those need."""
        needed = (
            max(len(one.bias) for one in each),
            max(0 if one.mask is None else len(one.mask) + 1 for one in each),
            max(len(one.bad_words) for one in each),
            max((len(word) for one in each for word in one.bad_words), default=0),
        )
        return Widths(*map(max, self, (size and max(_SMALLEST, power_of_two(size)) for size in needed)))


@struct.dataclass
class Constraints:
    """Every leaf has rows as its first axis. Lists are padded with -1."""

    min_tokens: Int[Array, " rows"]
    bias_ids: Int[Array, "rows biases"] | None
    bias: Float[Array, "rows biases"] | None
    masks: UInt32[Array, "rows words"] | None  # the last word holds for all later ids too
    bad_words: Int[Array, "rows words length"] | None  # each is padded on the left
    slots: Int[Array, " rows"]  # in the Automata
    states: Int[Array, " rows"]
    markers: Int[Array, "rows 2"]
    is_for_one_token: Bool[Array, " rows"]
    largest_id: Int[Array, " rows"]

    @staticmethod
    def pack(each: Sequence[Constraint], widths: Widths, automata: Sequence[Automaton]) -> "Constraints":
        ids, bias = np.full((len(each), widths.biases), _NONE, np.int32), np.zeros((len(each), widths.biases), "f4")
        masks = np.full((len(each), widths.mask), 2**32 - 1, np.uint32)
        bad_words = np.full((len(each), widths.bad_words, widths.bad_word), _NONE, np.int32)
        for row, one in enumerate(each):
            ids[row, : len(one.bias)], bias[row, : len(one.bias)] = list(one.bias), list(one.bias.values())
            if one.mask is not None:
                masks[row] = np.pad(one.mask, (0, widths.mask - len(one.mask)))
            for index, word in enumerate(one.bad_words):
                bad_words[row, index, -len(word) :] = word
        slot_of = {None: 0} | {automaton: slot for slot, automaton in enumerate(automata, 1)}
        arrays: dict[str, Any] = {
            "min_tokens": np.array([one.min_tokens for one in each], np.int32),
            "bias_ids": ids if widths.biases else None,
            "bias": bias if widths.biases else None,
            "masks": masks if widths.mask else None,
            "bad_words": bad_words if widths.bad_words else None,
            "slots": np.array([slot_of[one.automaton] for one in each], np.int32),
            "states": np.array([one.state for one in each], np.int32),
            "markers": np.array([one.markers for one in each], np.int32),
            "is_for_one_token": np.array([one.is_for_one_token for one in each]),
            "largest_id": np.array([one.largest_id for one in each], np.int32),
        }
        return Constraints(**arrays)

    def after_prompts(self, tokens: Int[Array, "rows length"], lengths: Int[Array, " rows"]) -> "Constraints":
        return dataclasses.replace(self, states=first_state(tokens, lengths, self.markers).astype(jnp.int32))

    def apply(
        self,
        automata: Automata | None,
        logits: Float[Array, "rows K+1 vocab"],
        history: Any,
        drafts: Int[Array, "rows K"],
        stop_tokens: Int[Array, "rows stops"],
    ) -> Float[Array, "rows K+1 vocab"]:
        """Each position is constrained as it would be after the drafts before it."""
        (_, width, vocab), states = logits.shape, self.states
        if self.bias_ids is not None:
            logits += _spread(self.bias_ids, self.bias, vocab)[:, None]
        is_stop, allowed = _spread(stop_tokens, 1.0, vocab) > 0, []
        for place in range(width):
            is_early = history.lengths + place - history.prompt_lengths < self.min_tokens
            here = ~(is_stop & is_early[:, None])
            if self.masks is not None:
                here &= _unpack(self.masks, vocab)
            if self.bad_words is not None:
                here &= ~_completing(self.bad_words, history, drafts[:, :place], vocab)
            if automata is not None:
                states = automata.advance(self.slots, states, drafts[:, place - 1]) if place else states
                here &= automata.allows(self.slots, states, is_stop)
            allowed.append(here)
        return jnp.where(jnp.stack(allowed, axis=1), logits, -jnp.inf)

    def advance(self, automata: Automata | None, tokens: Int[Array, "rows K+1"], counts: jax.Array) -> "Constraints":
        if automata is None:
            return self
        states = self.states
        for place in range(tokens.shape[1]):
            states = jnp.where(place < counts, automata.advance(self.slots, states, tokens[:, place]), states)
        return dataclasses.replace(self, states=states)


def bit_mask(token_ids: Sequence[int]) -> UInt32[np.ndarray, " words"]:
    """Token t is bit t % 32 of word t // 32, as in llguidance."""
    bits = np.zeros((max(token_ids, default=0) // 32 + 1) * 32, bool)
    bits[list(token_ids)] = True
    return np.packbits(bits, bitorder="little").view("<u4")


def _unpack(masks: UInt32[Array, "rows words"], vocab: int) -> Bool[Array, "rows vocab"]:
    words = jnp.pad(masks, ((0, 0), (0, max(0, vocab // 32 + 1 - masks.shape[1]))), "edge")
    return (words[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(len(masks), -1)[:, :vocab] > 0


def _spread(ids: Int[Array, "rows count"], values: Any, vocab: int) -> Float[Array, "rows vocab"]:
    places = jnp.arange(len(ids))[:, None], jnp.where(ids >= 0, ids, vocab)
    return jnp.zeros((len(ids), vocab), jnp.float32).at[places].add(values, mode="drop")


def _completing(words: jax.Array, history: Any, drafts: jax.Array, vocab: int) -> Bool[Array, "rows vocab"]:
    """The tokens that would end a bad word. The prompt does not count."""
    length = words.shape[2] - 1
    columns = history.lengths[:, None] + jnp.arange(-length, 0)
    recent = jnp.take_along_axis(history.tokens, columns, axis=1, mode="clip")
    recent = jnp.where(columns >= history.prompt_lengths[:, None], recent, _NONE)
    recent = jnp.concatenate([recent, drafts], axis=1)[:, None, -length:]
    has_begun = ((words[..., :-1] == recent) | (words[..., :-1] == _NONE)).all(axis=2)
    return _spread(jnp.where(has_begun, words[..., -1], _NONE), 1.0, vocab) > 0
