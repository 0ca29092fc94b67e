"""Downloads from the Hugging Face Hub, and says why a download failed."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.progress import ProgressBar
from jaxinfer.core.quoting import excerpt, quoted


class NotDownloaded(CheckpointError):
    """The Hub is out of reach. If the cache has other files of the revision, `snapshot` is their folder."""

    def __init__(self, message: str, snapshot: str | None = None) -> None:
        super().__init__(message)
        self.snapshot = snapshot


class _NoProgress(ProgressBar):
    def __init__(self, *args: Any, name: str | None = None, **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


def download(name: str, revision: str | None, patterns: Iterable[str], *, progress: bool = False) -> Path:
    """Returns the snapshot's folder, which is named after its commit."""
    options: dict[str, Any] = {"allow_patterns": list(patterns), "tqdm_class": None if progress else _NoProgress}
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, **options))
    except Exception as error:  # the HTTP client's errors share no base, and differ between Hub versions
        raise _explain(error, excerpt(name), revision) from error


def _explain(error: Exception, name: str, revision: str | None) -> CheckpointError:
    if isinstance(error, errors.RevisionNotFoundError):
        return CheckpointError(f"{name} has no branch, tag or commit named {quoted(revision)}.")
    if isinstance(error, errors.GatedRepoError):
        return CheckpointError(f"{name} is gated. Accept its terms on the Hub, and run `hf auth login`.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return CheckpointError(
            f"{name} is neither a folder nor a model on the Hugging Face Hub. "
            "Check its spelling; a private model needs `hf auth login`."
        )
    snapshot = getattr(error, "snapshot_path", None)
    status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
    if status in (401, 403):
        return NotDownloaded(
            f"The Hugging Face Hub refused access to {name} (HTTP {status}). Check that your token is valid and may "
            "read it: a fine-grained one needs access to gated or private models. `hf auth login` sets another.",
            snapshot,
        )
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return NotDownloaded(
            f"{name} is not a folder, and its revision {excerpt(revision or 'main')} is not fully downloaded. "
            "Unset HF_HUB_OFFLINE to download it.",
            snapshot,
        )
    reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    return NotDownloaded(
        f"{name} is not a folder, and it could not be downloaded from the Hugging Face Hub "
        f"({excerpt(reason)}). Check the name and the connection.",
        snapshot,
    )
