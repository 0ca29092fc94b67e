"""A checkpoint's files, from a folder or from the Hugging Face Hub."""

import glob
import json
import os
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub
import tqdm.auto
from huggingface_hub import errors

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]


class _NoProgress(tqdm.auto.tqdm):
    def __init__(self, *args: Any, name: str | None = None, **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


class Source:
    """From the Hub it fetches the small files at once and the weights on request, so a bad config is refused early."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ValueError(f"Expected a Hub id or a folder, not {path!r}.")
        self.name = os.fspath(path)
        local = Path(os.path.expanduser(self.name))
        if local.is_file():
            raise ValueError(f"{self.name} is a file. Give the folder that holds config.json and the safetensors.")
        self._on_hub = not local.is_dir()
        if self._on_hub and (not isinstance(path, str) or self.name.startswith((".", "/", "~"))):
            raise ValueError(f"The folder {self.name} does not exist.")
        self._folder = self._download(_SMALL_FILES, _NoProgress) if self._on_hub else local

    def weight_files(self, filenames: list[str]) -> dict[str, Path]:
        """The local paths of those that exist."""
        for filename in filenames:
            if PureWindowsPath(filename).anchor or ".." in PureWindowsPath(filename).parts:
                raise ValueError(f"{self.name} names the file {filename!r}, which lies outside its folder.")
        if self._on_hub and not all((self._folder / filename).is_file() for filename in filenames):
            self._folder = self._download([*_SMALL_FILES, *map(glob.escape, filenames)])
        return {filename: self._folder / filename for filename in filenames if (self._folder / filename).is_file()}

    def text(self, filename: str, *, required: bool = False) -> str | None:
        path = self._folder / filename
        if not path.is_file():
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

    def json(self, filename: str, *, required: bool = False) -> dict[str, Any] | None:
        text = self.text(filename, required=required)
        return None if text is None else _parse_object(text, f"{filename} of {self.name}")

    def _download(self, patterns: list[str], progress: Any = None) -> Path:
        try:
            return Path(huggingface_hub.snapshot_download(self.name, allow_patterns=patterns, tqdm_class=progress))
        except errors.GatedRepoError as error:
            raise ValueError(f"{self.name} is gated. Accept its terms on the Hub, and run `hf auth login`.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ValueError(
                f"{self.name} is neither a folder nor a model on the Hugging Face Hub. "
                "Check its spelling; a private model needs `hf auth login`."
            ) from error
        except Exception as error:  # the HTTP client's errors share no base, and differ between Hub versions
            reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
            raise ValueError(
                f"{self.name} is not a folder, and it could not be downloaded from the Hugging Face Hub "
                f"({reason}). Check the name and the connection."
            ) from error


def _parse_object(text: str, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise ValueError(f"{what} must hold a JSON object.")
    return value
