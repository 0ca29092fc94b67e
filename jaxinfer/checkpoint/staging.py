"""Replaces the files of a checkpoint or an adapter all together or not at all, and leaves the others alone.

Saves to one folder take turns under a lock. A save writes its files to `.saving/new`, moves those that they replace to
`.saving/old`, renames `new` to `arriving`, and moves its files in. The config leaves first and arrives last, so no
reader takes a mix of two checkpoints for one. If the process is killed in between, the name of that folder tells
`recover` which way to go.
"""

import contextlib
import filecmp
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock

from jaxinfer.checkpoint.filenames import ADAPTER_CONFIG, CONFIG

CONFIGS = CONFIG, ADAPTER_CONFIG  # a save has one of them
STAGE = ".saving"  # inside the folder, because a rename cannot leave a file system


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits for other saves to end, and settles one that was killed. The system frees a killed process's lock."""
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(lock := folder / f"{STAGE}.lock"):
        try:
            _settle(folder)
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()  # one who waits on it then takes a new one


def recover(folder: Path) -> None:
    """For a reader: if the folder is between two checkpoints, makes it one of them."""
    if (config := _staged_config(folder)) and not os.path.lexists(folder / config):
        with locked(folder):
            pass


@contextlib.contextmanager
def staged(folder: Path, stale: Collection[str]) -> Iterator[Path]:
    """Gives an empty folder to write in. If the block finishes, its files move into `folder` and `stale` ones go.

    The caller holds the lock.
    """
    try:
        (folder / STAGE / "old").mkdir(parents=True, exist_ok=True)  # NFS keeps it while a file of it is open
        (folder / STAGE / "new").mkdir()
        yield folder / STAGE / "new"
        _swap(folder, stale)
    finally:
        _settle(folder)
    for killed in folder.glob(f"{STAGE}-*"):  # earlier releases worked in these
        shutil.rmtree(killed, ignore_errors=True)


def _swap(folder: Path, stale: Collection[str]) -> None:
    new, old, arriving = (folder / STAGE / name for name in ("new", "old", "arriving"))
    names = _config_last(new)
    leaving = sorted(
        (name for name in {*names, *stale} if os.path.lexists(folder / name)), key=lambda name: name not in CONFIGS
    )
    for name in leaving:
        if Path(name).suffix and (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder.")
    for path in filter(Path.is_file, new.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    # Renames move a link and not its target, which may be another checkpoint's file or the Hub cache's.
    changed = [name for name in names if not _is_unchanged(folder / name, new / name)]
    if len(changed) == 1 and set(leaving) == set(names) and (new / changed[0]).is_file():
        os.replace(new / changed[0], folder / changed[0])  # as when only the weights are new: no reader sees a gap
        return
    moves = [(folder / name, old / name) for name in leaving] + [(new, arriving)]
    moves += [(arriving / name, folder / name) for name in names]
    started = 0
    try:
        for started, (source, target) in enumerate(moves, 1):  # noqa: B007
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(moves[:started]):
            if not os.path.lexists(source):
                os.replace(target, source)
        raise


def _is_unchanged(old: Path, new: Path) -> bool:
    comparable = new.suffix != ".safetensors" and old.is_file() and not old.is_symlink()
    return comparable and filecmp.cmp(old, new, shallow=False)


def _settle(folder: Path) -> None:
    """Finishes the moves or takes them back, and removes the stage. It may itself be killed at any point."""
    stage = folder / STAGE
    if stage.is_symlink():  # not of a save: nothing outside the folder may move
        stage.unlink()
    if not os.path.lexists(folder / (_staged_config(folder) or CONFIG)):
        source = stage / ("arriving" if (stage / "arriving").exists() else "old")
        if source.is_dir() and not source.is_symlink():
            for name in _config_last(source):
                os.replace(source / name, folder / name)
    shutil.rmtree(stage, ignore_errors=True)


def _staged_config(folder: Path) -> str | None:
    return next((name for name in CONFIGS if any(folder.glob(f"{STAGE}/*/{name}"))), None)


def _config_last(folder: Path) -> list[str]:
    return sorted(os.listdir(folder), key=CONFIGS.__contains__)
