"""Works out which checkpoint a model came from, where `jit` may have given it the origin of another."""

import json
from collections.abc import Mapping
from typing import Any

from jaxinfer.checkpoint.fingerprint import fingerprint_of, similarity
from jaxinfer.checkpoint.tokenizer import has_vocabulary, make_tokenizer
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.validation import is_traced
from jaxinfer.core.warning import warn
from jaxinfer.models.decoder import Model
from jaxinfer.models.origin import Origin
from jaxinfer.text.tokenizer import Tokenizer

_UNRELATED = 0.5  # a distance is 1 less the similarity of two embeddings
_ROUNDING = 1e-4  # more than a cast to bfloat16 moves one
_MARGIN = 4  # a checkpoint is ruled out if it is so many times further from the model than the nearest


def likely_origins(model: Model) -> list[Origin]:
    """Of the checkpoints that the model may have come from, those that its embedding does not rule out."""
    candidates = model.config.origin.candidates()
    if len(candidates) == 1:
        return candidates
    rows = fingerprint_of(model)
    distances = [
        _UNRELATED if each.fingerprint is None else 1 - similarity(each.fingerprint, rows) for each in candidates
    ]
    nearest = min(distances)
    furthest = _MARGIN * nearest + _ROUNDING if nearest < _UNRELATED else _UNRELATED
    return [each for each, distance in zip(candidates, distances, strict=True) if distance <= furthest] or candidates


def name_and_revision(model: Model) -> tuple[str | None, str | None]:
    """Of the checkpoint that has this model's weights, or None where there is reason to doubt that one does."""
    origin, *others = model.config.origin.candidates() if is_traced(model) else likely_origins(model)
    is_doubtful = any((each.name, each.revision) != (origin.name, origin.revision) for each in others)
    if origin.fingerprint is not None and not is_traced(model):
        is_doubtful |= 1 - similarity(origin.fingerprint, fingerprint_of(model)) > _ROUNDING
    return (None, None) if is_doubtful else (origin.name, origin.revision)


def check_one_tokenizer(origins: list[Origin]) -> None:
    files = origins[0].tokenizer
    if any(each.tokenizer != files and _meaning(each.tokenizer) != _meaning(files) for each in origins):
        raise CheckpointError(
            "This model came out of a jitted function, and jit does not tell checkpoints of one architecture apart. "
            "Several with different tokenizers are in use, and its weights do not show which it came from. "
            "Pass tokenizer=, with its Hub id or folder."
        )


def _meaning(files: Mapping[str, str]) -> dict[str, Any]:
    return {name: json.loads(text) if name.endswith(".json") else text for name, text in files.items()}


def own_tokenizer(model: Model) -> Tokenizer | None:
    """The tokenizer of the model's checkpoint. Token ids work without one, so a doubtful one only gets a warning."""
    origins = likely_origins(model)
    try:
        check_one_tokenizer(origins)
        files = origins[0].tokenizer
        return make_tokenizer(files, "the model's checkpoint") if has_vocabulary(files) else None
    except ValueError as error:
        warn(f"The model has no tokenizer, so only token ids will work. {error}")
        return None
