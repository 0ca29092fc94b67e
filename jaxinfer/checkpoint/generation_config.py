"""The sampling defaults that a checkpoint suggests."""

import json
from collections.abc import Mapping
from typing import Any

from jaxinfer.decoding.params import SamplingParams
from jaxinfer.quoting import quoted

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_FILTERS = ("temperature", "top_k", "top_p", "min_p")
_TRANSFORMERS_TOP_K = 50  # what a config that samples and names no top_k means there

# Options that change the text and that jaxinfer lacks, with the value at which each does nothing.
_NEUTRAL = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "typical_p", "guidance_scale", "num_return_sequences"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"], 0),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"], None),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "penalty_alpha", "top_h"], None),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config", "dola_layers"], None),
}
_KEPT = ("do_sample", "max_new_tokens", "stop_strings", *_PENALTIES, *_FILTERS, *_NEUTRAL)

SamplingEntries = tuple[tuple[str, str], ...]


def sampling_entries(raw: Mapping[str, Any]) -> SamplingEntries:
    """The entries that bear on sampling, in a hashable form. They are checked only if they come to be used."""
    return tuple((key, json.dumps(raw[key])) for key in _KEPT if raw.get(key) not in (None, []))


def default_params(entries: SamplingEntries | None) -> SamplingParams:
    """As in transformers, a generation config without `do_sample` means greedy decoding."""
    if entries is None:
        return SamplingParams()
    config = {key: json.loads(value) for key, value in entries}
    try:
        for key, neutral in _NEUTRAL.items():
            if config.get(key, neutral) != neutral:
                raise ValueError(f"{key}={quoted(config[key])} is not implemented.")
        settings = {key: config[key] for key in _PENALTIES if key in config}
        if config.get("do_sample"):
            settings |= {"top_k": _TRANSFORMERS_TOP_K} | {key: config[key] for key in _FILTERS if key in config}
        else:
            settings["temperature"] = 0
        return SamplingParams(**settings, max_tokens=config.get("max_new_tokens"), stop=config.get("stop_strings"))
    except ValueError as error:
        raise ValueError(
            f"In the checkpoint's generation config, {error} Pass sampling settings of your own."
        ) from None
