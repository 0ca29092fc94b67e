"""Sampling settings as arrays with one entry per row, so that other values never recompile."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxinfer.core import display
from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import MAX_SAMPLES
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import check_count, is_traced
from jaxinfer.models.buckets import power_of_two
from jaxinfer.sampling.automata import Automata
from jaxinfer.sampling.constraints import Constraints
from jaxinfer.sampling.params import RANGES, SamplingParams

NO_LIMIT = 2**30
NO_TOKEN = -1
_STOP_BUCKET = 16  # stop lists are padded to a multiple of this
_DTYPES = {
    **dict.fromkeys(RANGES, np.float32),
    **dict.fromkeys(["top_k", "max_tokens", "stop_token_ids", "seed"], np.int32),
    "ignore_eos": np.bool_,
    "seed_high": np.uint32,
}


@struct.dataclass
class PackedSampling:
    """Sampling settings as a pytree of arrays with a row for each prompt. Get one from `ji.pack_sampling`.

    `.replace(temperature=x)`, and likewise for the other arrays, takes a scalar or one value for each prompt, and those
    may be traced. Constraints, such as a grammar or a `logit_bias`, cannot be replaced, so pack again for others.

    Attributes:
        temperature, top_k, top_p, min_p: `[rows]`, with the meanings that they have in `SamplingParams`.
        repetition_penalty, presence_penalty, frequency_penalty, max_tokens, ignore_eos: `[rows]`, likewise.
        stop_token_ids: `[rows, stops]`, padded with -1.
        seed: `[rows]` of int32, with -1 for no seed.
        seed_high: The bits of a packed seed above the lowest 31. It is for internal use.
        n: The number of samples for each prompt. It is static.
        logprobs: How many of the likeliest tokens are reported. It is static.
    """

    temperature: Float[Array, " rows"]
    top_k: Int[Array, " rows"]
    top_p: Float[Array, " rows"]
    min_p: Float[Array, " rows"]
    repetition_penalty: Float[Array, " rows"]
    presence_penalty: Float[Array, " rows"]
    frequency_penalty: Float[Array, " rows"]
    max_tokens: Int[Array, " rows"]
    stop_token_ids: Int[Array, "rows stops"]
    ignore_eos: Bool[Array, " rows"]
    seed: Int[Array, " rows"]  # its low 31 bits, or -1 for none
    seed_high: UInt32[Array, " rows"]  # its other bits; private
    n: int = struct.field(pytree_node=False)
    logprobs: int = struct.field(pytree_node=False)
    _constraints: Constraints | None = None
    # All rows share them, so they move to a run's Plugins. A first axis of 1 shows whether a slice has cut them.
    _automata: Automata | None = None

    def __repr__(self) -> str:
        return display.line(self, "temperature", "top_k", "top_p", "n", "logprobs")


def pack_rows(each: Sequence[SamplingParams], columns: int) -> PackedSampling:
    """With so many columns of stop tokens. It refuses nothing: the engine packs several callers' rows together."""
    stops = [list(one.stop_token_ids or ()) for one in each]
    values: dict[str, Any] = {name: [getattr(one, name) for one in each] for name in (*RANGES, "ignore_eos")} | {
        "top_k": [min(one.top_k, NO_LIMIT) for one in each],
        "top_p": [max(one.top_p, 1e-30) for one in each],  # not to round to 0
        "max_tokens": [min(one.max_tokens or NO_LIMIT, NO_LIMIT) for one in each],
        "stop_token_ids": [ids + [NO_TOKEN] * (columns - len(ids)) for ids in stops],
        "seed": [-1 if one.seed is None else split_seed(one.seed)[1] for one in each],
        "seed_high": [split_seed(one.seed or 0)[0] for one in each],
    }
    arrays: dict[str, Any] = {name: np.array(values[name], dtype) for name, dtype in _DTYPES.items()}
    return PackedSampling(**arrays, n=each[0].n, logprobs=max(one.logprobs or 0 for one in each))


def stop_columns(params: Sequence[SamplingParams]) -> int:
    longest = max(1, *(len(one.stop_token_ids or ()) for one in params))
    return max(_STOP_BUCKET, power_of_two(longest))


def for_batch(sampling: PackedSampling, batch: int) -> PackedSampling:
    """Gives every field its dtype and a row per prompt, and checks the concrete ones."""
    arrays: dict[str, Any] = {}
    for name, dtype in _DTYPES.items():
        value = getattr(sampling, name)
        xp: Any = jnp if is_traced(value) else np
        given = xp.asarray(value)
        fits = np.can_cast(given.dtype, dtype, "same_kind") or (given.dtype.kind in "iu" and dtype is not np.bool_)
        if given.size and (not fits or (xp is np and dtype is np.int32 and (given != given.astype(dtype)).any())):
            raise RequestError(f"sampling.{name}={quoted(value)} does not fit {np.dtype(dtype).name}.")
        array = given.astype(dtype)
        if name == "stop_token_ids" and array.shape[-1:] == (0,):
            array = np.full(1, NO_TOKEN, dtype)
        shape = (batch, *(array.shape[-1:] or (1,))) if name == "stop_token_ids" else (batch,)
        if array.shape not in (shape, (1, *shape[1:]), shape[1:]):
            raise RequestError(f"sampling.{name} has shape {list(array.shape)}; these prompts need {list(shape)}.")
        if xp is np and name in RANGES and not RANGES[name][0](array).all():
            raise RequestError(f"{name}={quoted(array.tolist())} must be {RANGES[name][1]}.")
        if xp is np and name == "max_tokens" and (array < 1).any():
            raise RequestError(f"max_tokens={quoted(array.tolist())} must be at least 1.")
        arrays[name] = xp.broadcast_to(array, shape)
    n, logprobs = (
        check_count("n", sampling.n, maximum=MAX_SAMPLES),
        check_count("logprobs", sampling.logprobs or 0, minimum=0),
    )
    constraints = jax.tree.map(functools.partial(_for_each_prompt, batch=batch), sampling._constraints)
    return dataclasses.replace(sampling, **arrays, n=n, logprobs=logprobs, _constraints=constraints)


def _for_each_prompt(array: Any, batch: int) -> Any:
    if len(array) not in (1, batch):
        raise RequestError(f"sampling has constraints for {len(array)} prompts, and there are {batch}.")
    return (jnp if is_traced(array) else np).broadcast_to(array, (batch, *array.shape[1:]))


def split_seed(seed: int) -> tuple[int, int]:
    """As `seed_words` has it."""
    return divmod(seed, 2**31)


def seed_words(sampling: PackedSampling) -> UInt32[Array, "rows 2"]:
    return jnp.stack([sampling.seed_high, sampling.seed.astype(jnp.uint32)], axis=1)


def check_against_vocabulary(stop_token_ids: Any, logprobs: int, vocab_size: int, listed_ids: Any = 0) -> None:
    for name, ids in {"stop_token_ids": stop_token_ids, "logit_bias or allowed_token_ids": listed_ids}.items():
        if not is_traced(ids) and np.max(ids, initial=0) >= vocab_size:
            raise RequestError(f"{name} has {np.max(ids)}, outside the vocabulary, 0 to {vocab_size - 1}.")
    if logprobs > vocab_size:
        raise RequestError(f"logprobs={logprobs} is more than the vocabulary's {vocab_size} tokens.")


def out_of_range(sampling: PackedSampling, vocab_size: int) -> jax.Array:
    """The same checks on the device, per row."""
    bad = (sampling.max_tokens < 1) | (sampling.stop_token_ids >= vocab_size).any(axis=1)
    for name, (holds, _) in RANGES.items():
        bad |= ~holds(getattr(sampling, name))
    return bad if sampling._constraints is None else bad | (sampling._constraints.largest_id >= vocab_size)
