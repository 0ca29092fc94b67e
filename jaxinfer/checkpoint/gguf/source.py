"""Finds the GGUF file that a path or a Hub id means, and shows it as the folder that it was made from."""

import functools
import json
import os
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath

from jaxinfer.checkpoint.filenames import CONFIG, GENERATION_CONFIG
from jaxinfer.checkpoint.gguf.config import generation_config, model_config
from jaxinfer.checkpoint.gguf.file import read_files
from jaxinfer.checkpoint.gguf.layout import model_tensors
from jaxinfer.checkpoint.gguf.vocabulary import Vocabulary
from jaxinfer.checkpoint.source import Source
from jaxinfer.checkpoint.tensors import Tensors
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.quoting import excerpt, listed, quoted
from jaxinfer.core.warning import warn

_SUFFIX = re.compile(r"(?:-\d{5}-of-(\d{5}))?\.gguf$", re.IGNORECASE)
# An image encoder, an MTP head, or an importance matrix. A model that was made with one also has its type in its name.
_NO_MODEL = re.compile(r"mmproj|^mtp-|^(?!.*(q\d|f16|f32)).*imatrix", re.IGNORECASE)


class GGUFSource(Source):
    def __init__(self, name: str, folder: Source, filenames: list[str]) -> None:
        self.name, self.revision, self._of_files = name, folder.revision, folder
        paths = folder.weight_files(filenames)
        if missing := [filename for filename in filenames if filename not in paths]:
            raise CheckpointError(f"{folder.name} lacks {excerpt(missing[0])}. Download it again.")
        self._model = read_files(list(paths.values()))
        self._vocabulary = Vocabulary(self._model.metadata)
        self._config = model_config(self._model) | {"eos_token_id": self._vocabulary.stop_token_ids() or None}
        self._texts = {CONFIG: json.dumps(self._config)}
        if generation := generation_config(self._model):
            self._texts[GENERATION_CONFIG] = json.dumps(generation | {"eos_token_id": self._config["eos_token_id"]})

    def tensors(self) -> Tensors:
        return model_tensors(self._model, self._config)

    def has(self, filename: str) -> bool:
        return filename in self._texts

    def text(self, filename: str, *, required: bool = False) -> str | None:
        return self._texts.get(filename)

    def tokenizer_texts(self) -> dict[str, str]:
        return dict(self._tokenizer_texts)

    def unchanged(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._of_files.unchanged()

    @functools.cached_property
    def _tokenizer_texts(self) -> dict[str, str]:
        try:
            return self._vocabulary.files() if self._vocabulary.tokens else {}
        except Exception as error:  # the tokenizers library raises nothing narrower
            warn(
                f"{self.name} gets no tokenizer. {excerpt(str(error))} Pass tokenizer=, with the Hub id of the model "
                "that it was made from."
            )
            return {}


def open_source(path: str | os.PathLike[str], revision: str | None = None) -> Source:
    """`path` may also be a GGUF file, a place that has only such files, or "place:Q4_K_M" to choose among them."""
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    local, (place, _, choice) = Path(os.path.expanduser(name)), name.rpartition(":")
    if _has_a_choice(name):
        folder = Source(place, revision)
        return GGUFSource(name, folder, _choose(place, folder.filenames(), choice))
    if _is_a_file(name):
        if not os.path.exists(local):
            raise CheckpointError(f"The file {excerpt(name)} does not exist. For one on the Hub, write 'repo:Q4_K_M'.")
        beside = [file.name for file in local.parent.iterdir()]
        return GGUFSource(name, Source(local.parent, revision), _by_model(beside)[_model_of(local.name)])
    folder = Source(path, revision)
    # Listing a repo takes a request, so one with a config is listed only if its name says GGUF, as is the custom.
    if os.path.isdir(local) or "gguf" in name.lower() or not folder.has(CONFIG):
        filenames = folder.filenames()
        if _by_model(filenames) and not any(each.endswith(".safetensors") for each in filenames):
            return GGUFSource(name, folder, _choose(name, filenames, None))
    return folder


def names_a_gguf_file(name: str) -> bool:
    return _has_a_choice(name) or _is_a_file(name)


def _has_a_choice(name: str) -> bool:
    place, _, choice = name.rpartition(":")
    return len(place) > 1 and not os.path.exists(os.path.expanduser(name)) and bool(re.fullmatch(r"\w[\w./-]*", choice))


def _is_a_file(name: str) -> bool:
    """It need not exist. The name of a folder or of a repo may end in .gguf too."""
    local = os.path.expanduser(name)
    may_be_a_repo = not os.path.exists(local) and re.fullmatch(r"\w[^/]*/[^/]+", name)
    return bool(_SUFFIX.search(name)) and not os.path.isdir(local) and not may_be_a_repo


def _model_of(filename: str) -> tuple[str, str]:
    """The name without its suffix, and the number of files that the model is split over, if it is."""
    stem, count, _ = _SUFFIX.split(filename)
    return stem, count or ""


def _by_model(filenames: Iterable[str]) -> dict[tuple[str, str], list[str]]:
    models: dict[tuple[str, str], list[str]] = {}
    for filename in sorted(filter(_SUFFIX.search, filenames)):
        models.setdefault(_model_of(filename), []).append(filename)
    return models


def _choose(place: str, filenames: list[str], choice: str | None) -> list[str]:
    models: dict[str, list[str]] = {}
    found = _by_model(name for name in filenames if not _NO_MODEL.search(PurePosixPath(name).name))
    for (stem, _), files in sorted(found.items()):
        models.setdefault(stem, files)  # a merged file goes before the parts that it was made from
    if not models:
        raise CheckpointError(f"{place} has no GGUF file of a model. Offline, only those that are downloaded count.")

    def ending_in(end: str) -> list[str]:
        pattern = re.compile(rf"(?<![a-z0-9]){re.escape(end)}$", re.IGNORECASE)
        return [end] if end in models else list(filter(pattern.search, models))

    chosen = list(models) if choice is None else ending_in(_SUFFIX.sub("", choice))
    if len(chosen) == 1:
        return models[chosen[0]]
    problem = f"has no GGUF file for {quoted(choice)}" if not chosen else "has several GGUF files"
    first = (stems := chosen or list(models))[0]
    endings = [first[word.start() :] for word in re.finditer(r"\w+", first)]
    example = next((end for end in reversed(endings) if ending_in(end) == [first]), first)
    raise CheckpointError(
        f"{place} {problem}. Choose one by the end of its name, as in {quoted(f'{place}:{example}')}. "
        f"It has {listed(stems)}."
    )
