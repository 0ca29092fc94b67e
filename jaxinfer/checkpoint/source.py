"""A checkpoint's files, from a folder or from the Hugging Face Hub."""

import contextlib
import glob
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub
from safetensors import SafetensorError

from jaxinfer.checkpoint.filenames import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    TEMPLATES_FOLDER,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
)
from jaxinfer.checkpoint.foreign import refuse_foreign_files
from jaxinfer.checkpoint.hub import NotDownloaded, download
from jaxinfer.checkpoint.staging import STAGE, recover
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.limits import MAX_FILE_BYTES, check_depth, check_limit, too_deep
from jaxinfer.core.quoting import excerpt, quoted

_NAMED_TEMPLATES = f"{TEMPLATES_FOLDER}/*.jinja"
# Offline, a checkpoint loads though these are missing from the cache.
_SELDOM_NEEDED = (ADAPTER_CONFIG, _NAMED_TEMPLATES, "special_tokens_map.json", "added_tokens.json")


class Source:
    """From the Hub it fetches the small files at once and the weights on request, so a bad config is refused early."""

    def __init__(self, path: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise CheckpointError(f"Expected a Hub id or a folder, not {quoted(path)}.")
        if revision is not None and not (isinstance(revision, str) and revision):
            raise CheckpointError(f"revision={quoted(revision)} must be the name of a branch, a tag or a commit.")
        self.name, self.revision = os.fspath(path), revision
        local = Path(os.path.expanduser(self.name))
        if os.path.isfile(local):
            refuse_foreign_files(self.name, [local.name])
            raise CheckpointError(f"{self.name} is a file. Give the folder that holds config.json and the safetensors.")
        self._on_hub = not os.path.isdir(local)
        if self._on_hub and (not isinstance(path, str) or self.name.startswith((".", "/", "~"))):
            raise CheckpointError(f"The folder {excerpt(self.name)} does not exist.")
        if revision is not None and not self._on_hub:
            raise CheckpointError(f"revision={quoted(revision)} applies to a Hub id, and {self.name} is a folder.")
        self._folder, self._has_small_files = local, True
        self._read: dict[Path, tuple[int, int]] = {}  # the version of each file that has been handed out
        if self._on_hub:
            self._download_small_files(revision)
        else:
            self._recover()
            self._noted(CONFIG)

    def has(self, filename: str) -> bool:
        """Whether the file is at hand, with no download."""
        path = self._path(filename)
        if os.path.islink(path) and not os.path.exists(path):  # as in a snapshot that was copied out of the Hub's cache
            raise CheckpointError(f"{filename} of {self.name} is a link to {os.readlink(path)}, which does not exist.")
        return os.path.isfile(path)

    def filenames(self) -> list[str]:
        """If the Hub is out of reach, those that are downloaded. GGUF repos keep large models one folder down."""
        if self._on_hub:
            with contextlib.suppress(Exception):
                return huggingface_hub.list_repo_files(self.name, revision=self._folder.name)
        paths = [*self._folder.glob("*"), *self._folder.glob("*/*.gguf")]
        return [path.relative_to(self._folder).as_posix() for path in paths]

    def lacking(self, problem: str) -> CheckpointError:
        """The error for a missing config or missing weights. If it can tell what is there instead, it raises that."""
        filenames = self.filenames()
        for kept in self._folder.glob(f"{STAGE}-*/old/{CONFIG}"):  # as an earlier release left it
            raise CheckpointError(
                f"A save to {self.name} was killed as it moved its files in. Nothing is lost: the files that had left "
                f"are in {kept.parent}, and those yet to arrive are in {kept.parent.with_name('new')}."
            )
        if not any(name.startswith("model") and name.endswith(".safetensors") for name in filenames):
            refuse_foreign_files(self.name, filenames)
        offline = self._on_hub and huggingface_hub.constants.HF_HUB_OFFLINE
        return CheckpointError(
            f"{self.name} {problem}" + " HF_HUB_OFFLINE is set, so nothing was downloaded." * offline
        )

    def weight_files(self, filenames: list[str]) -> dict[str, Path]:
        """The local paths of those that exist."""
        if not all([self.has(filename) for filename in filenames]):  # noqa: C419 (it checks each name too)
            self._fetch(map(glob.escape, filenames), progress=True)
        return {filename: self._noted(filename) for filename in filenames if self.has(filename)}

    def tokenizer_texts(self) -> dict[str, str]:
        """Raises NotDownloaded if the Hub's cache has only the model, as transformers leaves it without a tokenizer."""
        names = [*TOKENIZER_FILES, *(f"{TEMPLATES_FOLDER}/{path.name}" for path in self._folder.glob(_NAMED_TEMPLATES))]
        if not self.has("tokenizer.json") and (self.has("tokenizer_config.json") or self.has(VOCABULARY_FILES[0])):
            names += VOCABULARY_FILES
            if not all(map(self.has, VOCABULARY_FILES)):
                self._fetch(VOCABULARY_FILES)
        # Checkpoints of one run have equal files, and each model keeps its own.
        return {name: sys.intern(text) for name in names if (text := self.text(name)) is not None}

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around a load, which opens each file many times. A save beside it could give it parts of two checkpoints."""
        try:
            yield
        except (ValueError, OSError, SafetensorError):
            self._check_unchanged()
            raise
        self._check_unchanged()

    def text(self, filename: str, *, required: bool = False) -> str | None:
        if not self._has_small_files and filename not in _SELDOM_NEEDED and not self.has(filename):
            self._fetch([glob.escape(filename)])  # which fails if the Hub has it
        if not self.has(filename):
            if required and filename == CONFIG:
                raise self.lacking(f"has no {filename}.")
            if required:
                raise CheckpointError(f"{self.name} has no {excerpt(filename)}.")
            return None
        path, what = self._noted(filename), f"{filename} of {self.name}"
        try:
            check_limit(
                what, path.stat().st_size, MAX_FILE_BYTES, "bytes", "Check that it is the right file.", CheckpointError
            )
            # From the first bytes, the json module tells the UTF encodings apart, with or without a byte-order mark.
            with path.open("rb") as file:
                encoding = json.detect_encoding(file.read(4))
            return path.read_text(encoding=encoding)
        except (OSError, UnicodeDecodeError) as error:
            raise CheckpointError(f"Cannot read {what}: {error}") from error

    def json(self, filename: str, *, required: bool = False) -> dict[str, Any] | None:
        text = self.text(filename, required=required)
        return None if text is None else parse_object(text, f"{filename} of {self.name}")

    def _path(self, filename: str) -> Path:
        if PureWindowsPath(filename).anchor or ".." in PureWindowsPath(filename).parts:
            raise CheckpointError(f"{self.name} names the file {quoted(filename)}, which lies outside its folder.")
        return self._folder / filename

    def _noted(self, filename: str) -> Path:
        self._read.setdefault(path := self._path(filename), _version(path))
        return path

    def _check_unchanged(self) -> None:
        if not self._on_hub and any(_version(path) != version for path, version in self._read.items()):
            raise CheckpointError(f"{self.name} was saved over while it was being read. Load it again.")

    def _recover(self) -> None:
        try:
            recover(self._folder)
        except OSError as error:
            raise CheckpointError(
                f"A save to {self.name} was killed as it moved its files in, and they cannot be put in order "
                f"({error.strerror}). Nothing is lost: load it once as a user who may write there."
            ) from error

    def _download_small_files(self, revision: str | None) -> None:
        try:
            self._folder = download(
                self.name, revision, [CONFIG, GENERATION_CONFIG, INDEX, *_SELDOM_NEEDED, *TOKENIZER_FILES]
            )
        except NotDownloaded as error:
            if error.snapshot is None:
                raise
            self._folder, self._has_small_files = Path(error.snapshot), False

    def _fetch(self, patterns: Iterable[str], *, progress: bool = False) -> None:
        """From the commit of the small files, as a branch may have moved on. The Hub's client warns if none matches."""
        if self._on_hub:
            download(self.name, self._folder.name, [*patterns, *[CONFIG] * self.has(CONFIG)], progress=progress)


def _version(path: Path) -> tuple[int, int]:
    try:
        return (status := path.stat()).st_ino, status.st_mtime_ns
    except OSError:
        return 0, 0


def folder_path(folder: Any) -> Path:
    """A local folder, which need not exist yet."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise CheckpointError(f"Expected the path of a folder, not {quoted(folder)}.")
    if os.path.isfile(path := Path(os.path.expanduser(folder))):
        raise CheckpointError(f"{path} is a file. Give a folder.")
    return path


def parse_object(text: str, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{what} is not valid JSON: {error}.") from error
    except RecursionError:
        raise too_deep(what, CheckpointError) from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{what} must hold a JSON object.")
    check_depth(what, value, CheckpointError)
    return value


def lasting_name(name: str) -> str:
    """A Hub id, or a path that leads to the same place from any working directory."""
    return os.path.abspath(local) if os.path.exists(local := os.path.expanduser(name)) else name
