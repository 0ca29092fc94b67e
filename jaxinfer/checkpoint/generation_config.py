"""The sampling defaults that a checkpoint suggests."""

import json
from collections.abc import Mapping
from typing import Any

from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.quoting import quoted
from jaxinfer.core.warning import warn
from jaxinfer.models.families.reader import SAMPLING_KEYS
from jaxinfer.models.origin import Origin
from jaxinfer.sampling.params import SamplingParams

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_FILTERS = ("temperature", "top_k", "top_p", "min_p")
_TRANSFORMERS_TOP_K = 50  # what a config that samples and names no top_k means there

# Options that change the text and that jaxinfer lacks, with the value at which each does nothing.
_REFUSED = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "typical_p", "guidance_scale", "num_return_sequences"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"], 0),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"], None),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "penalty_alpha", "top_h"], None),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config", "dola_layers"], None),
}
# Likewise, but these only get a warning.
_NOT_APPLIED = {"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "token_healing": False}
_NOT_APPLIED |= dict.fromkeys(["max_time", "constraints"])  # type: ignore[arg-type]

SamplingEntries = tuple[tuple[str, str], ...]


def sampling_entries(raw: Mapping[str, Any]) -> SamplingEntries:
    """The entries that bear on sampling, in a hashable form. They are checked only if they come to be used."""
    return tuple((key, json.dumps(raw[key])) for key in (*SAMPLING_KEYS, *_REFUSED) if raw.get(key) not in (None, []))


def checkpoint_params(origin: Origin, max_model_len: int) -> SamplingParams:
    """From generation_config.json or else, as older checkpoints have it, from config.json."""
    if origin.generation_config is None:
        return default_params(sampling_entries({key: origin.config.get(key) for key in SAMPLING_KEYS}) or None)
    config = json.loads(origin.generation_config)
    passed_over = [key for key, neutral in _NOT_APPLIED.items() if config.get(key) not in (None, neutral)]
    if isinstance(length := config.get("max_length"), int) and length < max_model_len:
        passed_over += [] if config.get("max_new_tokens") else ["max_length"]
    for key in passed_over:
        advice = " Pass max_tokens or max_model_len instead." * (key == "max_length")
        warn(f"The generation config's {key}={quoted(config[key])} is not applied.{advice}")
    return default_params(sampling_entries(config))


def default_params(entries: SamplingEntries | None) -> SamplingParams:
    """As in transformers, a config without `do_sample` means greedy decoding. As in vLLM, none means temperature 1."""
    if entries is None:
        return SamplingParams()
    config = {key: json.loads(value) for key, value in entries}
    try:
        for key, neutral in _REFUSED.items():
            if config.get(key, neutral) != neutral:
                raise CheckpointError(f"{key}={quoted(config[key])} is not implemented.")
        settings = {key: config[key] for key in _PENALTIES if key in config}
        if config.get("do_sample"):
            settings |= {"top_k": _TRANSFORMERS_TOP_K} | {key: config[key] for key in _FILTERS if key in config}
        else:
            settings["temperature"] = 0
        return SamplingParams(**settings, max_tokens=config.get("max_new_tokens"), stop=config.get("stop_strings"))
    except ValueError as error:
        raise CheckpointError(
            f"In the checkpoint's generation config, {error} Pass sampling settings of your own."
        ) from None
