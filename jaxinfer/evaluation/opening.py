"""Makes an `LLM` of lm-eval's model arguments.

lm-eval's **window** counts the tokens that the model reads. `max_model_len` also counts the last scored token, which
is only predicted. So an `LLM` serves a window of `max_model_len - 1`.
"""

import dataclasses
import inspect
import random
from typing import Any

from jaxinfer.api.llm import LLM
from jaxinfer.core.quoting import listed, quoted
from jaxinfer.parallel.mesh import make_mesh

_AXES = ("ep", "tp", "dcp")  # a command line cannot spell a Mesh
_OF_LOADING = ("tokenizer", "revision", "dtype", "quantization")
# lm-eval's command gives these to every model. The engine sizes its batches, and JAX chooses the device.
_UNUSED = ("batch_size", "max_batch_size", "device", "trust_remote_code")


def open_llm(pretrained: Any, window: int | None, arguments: dict[str, Any]) -> LLM:
    options = {name: value for name, value in arguments.items() if name not in _UNUSED}
    if pretrained is None:
        raise ValueError("Name the model to evaluate, as in --model_args pretrained=ID_OR_FOLDER.")
    if unknown := options.keys() - ({*inspect.signature(LLM).parameters, *_AXES} - {"model"}):
        raise ValueError(f"Unknown model arguments: {listed(sorted(unknown))}. Those of ji.LLM are accepted.")
    if isinstance(pretrained, LLM):
        if options:
            raise ValueError(f"This LLM is already made. Give {listed(options)} to ji.LLM instead.")
        if window is not None and window >= pretrained.max_model_len:
            raise ValueError(f"A window of {quoted(window)} tokens needs an LLM with max_model_len={window + 1}.")
        return pretrained
    if sizes := {axis: options.pop(axis) for axis in _AXES if axis in options}:
        if "mesh" in options:
            raise ValueError(f"Give either mesh or {listed(sizes)}.")
        options["mesh"] = make_mesh(**sizes)
    options.setdefault("seed", _seed_of_the_run())

    # This one only loads and checks: a cache is not allocated before its first use.
    with LLM(pretrained, max_model_len=window, **options) as loaded:
        model, tokenizer = loaded.model, loaded.tokenizer
    # The added position is never computed, so the model stays within the length that it was made for.
    config = dataclasses.replace(model.config, max_model_len=model.config.max_model_len + 1)
    model = dataclasses.replace(model, config=config)
    options = {name: value for name, value in options.items() if name not in _OF_LOADING}
    return LLM(model, tokenizer=tokenizer, max_model_len=window and window + 1, **options)


def _seed_of_the_run() -> int:
    """lm-eval seeds `random`. The draw is from a copy, so that tasks get the numbers that they do with any model."""
    copy = random.Random()
    copy.setstate(random.getstate())
    return copy.getrandbits(63)
