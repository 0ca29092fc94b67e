"""A checkpoint's files, from a folder or from the Hugging Face Hub."""

import contextlib
import glob
import json
import os
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from jaxinfer.checkpoint.foreign import refuse_foreign_files
from jaxinfer.progress import ProgressBar
from jaxinfer.quoting import quoted

CONFIG, GENERATION_CONFIG, INDEX = "config.json", "generation_config.json", "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
STAGING = ".saving-"  # the prefix of the folder in which `save` works
_SMALL_FILES = [CONFIG, GENERATION_CONFIG, INDEX, *TOKENIZER_FILES]


class _NoProgress(ProgressBar):
    def __init__(self, *args: Any, name: str | None = None, **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


class Source:
    """From the Hub it fetches the small files at once and the weights on request, so a bad config is refused early."""

    def __init__(self, path: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ValueError(f"Expected a Hub id or a folder, not {quoted(path)}.")
        if revision is not None and not (isinstance(revision, str) and revision):
            raise ValueError(f"revision={quoted(revision)} must be the name of a branch, a tag or a commit.")
        self.name = os.fspath(path)
        local = Path(os.path.expanduser(self.name))
        if local.is_file():
            refuse_foreign_files(self.name, [local.name])
            raise ValueError(f"{self.name} is a file. Give the folder that holds config.json and the safetensors.")
        self._on_hub = not local.is_dir()
        if self._on_hub and (not isinstance(path, str) or self.name.startswith((".", "/", "~"))):
            raise ValueError(f"The folder {self.name} does not exist.")
        if revision is not None and not self._on_hub:
            raise ValueError(f"revision={quoted(revision)} applies to a Hub id, and {self.name} is a folder.")
        self._folder = self._download(_SMALL_FILES, revision, _NoProgress) if self._on_hub else local

    def has(self, filename: str) -> bool:
        """Whether the file is at hand, with no download."""
        path = self._folder / filename
        if os.path.islink(path) and not os.path.exists(path):  # as in a snapshot that was copied out of the Hub's cache
            raise ValueError(f"{filename} of {self.name} is a link to {os.readlink(path)}, which does not exist.")
        return os.path.isfile(path)

    def lacking(self, problem: str) -> ValueError:
        """The error for a missing config or missing weights. If it can tell what is there instead, it raises that."""
        filenames = [path.name for path in self._folder.glob("*")]
        if self._on_hub:
            with contextlib.suppress(Exception):  # the listing only improves the message
                filenames = huggingface_hub.list_repo_files(self.name, revision=self._folder.name)
        for kept in self._folder.glob(f"{STAGING}*/old/{CONFIG}"):
            raise ValueError(
                f"A save to {self.name} was killed as it moved its files in. Nothing is lost: the files that had left "
                f"are in {kept.parent}, and those yet to arrive are in {kept.parent.with_name('new')}."
            )
        if not any(name.startswith("model") and name.endswith(".safetensors") for name in filenames):
            refuse_foreign_files(self.name, filenames)
        offline = self._on_hub and huggingface_hub.constants.HF_HUB_OFFLINE
        return ValueError(f"{self.name} {problem}" + " HF_HUB_OFFLINE is set, so nothing was downloaded." * offline)

    def weight_files(self, filenames: list[str]) -> dict[str, Path]:
        """The local paths of those that exist."""
        for filename in filenames:
            if PureWindowsPath(filename).anchor or ".." in PureWindowsPath(filename).parts:
                raise ValueError(f"{self.name} names the file {quoted(filename)}, which lies outside its folder.")
        if self._on_hub and not all(map(self.has, filenames)):
            # A snapshot's folder is named after its commit, and a branch may have moved on since the small files came.
            self._folder = self._download([*_SMALL_FILES, *map(glob.escape, filenames)], self._folder.name)
        return {filename: self._folder / filename for filename in filenames if self.has(filename)}

    def text(self, filename: str, *, required: bool = False) -> str | None:
        path = self._folder / filename
        if not self.has(filename):
            if required and filename == CONFIG:
                raise self.lacking(f"has no {filename}.")
            if required:
                raise ValueError(f"{self.name} has no {filename}.")
            return None
        try:
            # From the first bytes, the json module tells the UTF encodings apart, with or without a byte-order mark.
            with path.open("rb") as file:
                encoding = json.detect_encoding(file.read(4))
            return path.read_text(encoding=encoding)
        except (OSError, UnicodeDecodeError) as error:
            raise ValueError(f"Cannot read {filename} of {self.name}: {error}") from error

    def texts(self, filenames: Iterable[str]) -> dict[str, str]:
        """Of those that exist."""
        return {filename: text for filename in filenames if (text := self.text(filename)) is not None}

    def json(self, filename: str, *, required: bool = False) -> dict[str, Any] | None:
        text = self.text(filename, required=required)
        return None if text is None else _parse_object(text, f"{filename} of {self.name}")

    def _download(self, patterns: list[str], revision: str | None, progress: Any = None) -> Path:
        try:
            options: dict[str, Any] = {"revision": revision, "allow_patterns": patterns, "tqdm_class": progress}
            return Path(huggingface_hub.snapshot_download(self.name, **options))
        except errors.RevisionNotFoundError as error:
            raise ValueError(f"{self.name} has no branch, tag or commit named {quoted(revision)}.") from error
        except errors.GatedRepoError as error:
            raise ValueError(f"{self.name} is gated. Accept its terms on the Hub, and run `hf auth login`.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ValueError(
                f"{self.name} is neither a folder nor a model on the Hugging Face Hub. "
                "Check its spelling; a private model needs `hf auth login`."
            ) from error
        except Exception as error:  # the HTTP client's errors share no base, and differ between Hub versions
            if huggingface_hub.constants.HF_HUB_OFFLINE:
                raise ValueError(
                    f"{self.name} is not a folder, and its revision {revision or 'main'} is not fully downloaded. "
                    "Unset HF_HUB_OFFLINE to download it."
                ) from error
            reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
            raise ValueError(
                f"{self.name} is not a folder, and it could not be downloaded from the Hugging Face Hub "
                f"({reason}). Check the name and the connection."
            ) from error


def folder_path(folder: Any) -> Path:
    """A local folder, which need not exist yet."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ValueError(f"Expected the path of a folder, not {quoted(folder)}.")
    if os.path.isfile(path := Path(os.path.expanduser(folder))):
        raise ValueError(f"{path} is a file. Give a folder.")
    return path


def _parse_object(text: str, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise ValueError(f"{what} must hold a JSON object.")
    return value
