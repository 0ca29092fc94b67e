"""A task's generation options, with the meanings that lm-eval's `hf` model gives them."""

import dataclasses
import json
from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs

from jaxinfer.checkpoint.generation_config import default_params, sampling_entries
from jaxinfer.checkpoint.origins import likely_origins
from jaxinfer.core.errors import RequestError
from jaxinfer.core.quoting import listed, quoted
from jaxinfer.core.validation import check_count
from jaxinfer.models.decoder import Model
from jaxinfer.models.families.reader import SAMPLING_KEYS
from jaxinfer.sampling.params import RANGES, SamplingParams

MAX_GEN_TOKS = 256  # lm-eval's default
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1}


def checkpoint_defaults(model: Model) -> SamplingParams:
    """The task decides whether to sample. As in transformers, the checkpoint's filters and penalty then apply."""
    origin = likely_origins(model)[0]
    older = {key: origin.config.get(key) for key in SAMPLING_KEYS}
    config = older if origin.generation_config is None else json.loads(origin.generation_config)
    unread = dict.fromkeys(["temperature", "presence_penalty", "frequency_penalty"])
    return default_params(sampling_entries(config | unread | {"do_sample": True}))


def read_options(options: Any, defaults: SamplingParams, length: int, window: int) -> tuple[SamplingParams, int]:
    """The settings for a context of that length, and how many of its last tokens leave room for the answer."""
    if not isinstance(options, dict):
        raise RequestError(f"Generation options must be a dict, not {quoted(options)}.")
    given = dict(normalize_gen_kwargs(options, MAX_GEN_TOKS))
    until, count, samples = given.pop("until"), given.pop("max_gen_toks"), given.pop("do_sample")
    total = given.pop("max_length", None)
    given = {name: value for name, value in given.items() if name not in _NEUTRAL or value != _NEUTRAL[name]}
    if unknown := given.keys() - RANGES.keys():
        raise RequestError(
            f"These generation options are not implemented: {listed(sorted(unknown))}. "
            f"The known ones are until, max_gen_toks, max_length, do_sample, {', '.join(RANGES)}."
        )
    given["temperature"] = float(given.get("temperature", 0))
    if not isinstance(samples, bool) or (samples and not given["temperature"]):
        raise RequestError(f"do_sample={quoted(samples)} must be False, or True with a temperature above 0.")
    if check_count("max_gen_toks", count) >= window:
        raise RequestError(f"max_gen_toks={count} leaves no room for a context in a window of {window} tokens.")
    kept = min(length, window - count)
    if total is not None:  # transformers' name for the length of both together
        count = check_count("max_length", total, minimum=kept + 1, maximum=window) - kept
    stops = [each for each in until if each not in ("", None)]
    return dataclasses.replace(defaults, **given, stop=stops, max_tokens=count), kept
