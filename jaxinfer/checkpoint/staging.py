"""Replaces a checkpoint's files all together or not at all, and leaves the rest of its folder alone."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from jaxinfer.checkpoint.source import CONFIG, STAGING


@contextlib.contextmanager
def staged(folder: Path, stale: Collection[str]) -> Iterator[Path]:
    """Gives an empty folder to write in. If the block finishes, its files move into `folder` and `stale` ones go."""
    folder.mkdir(parents=True, exist_ok=True)
    stage = Path(tempfile.mkdtemp(prefix=STAGING, dir=folder))  # inside, because a rename cannot leave a file system
    new, old = stage / "new", stage / "old"
    try:
        new.mkdir()
        old.mkdir()
        yield new
        _swap(folder, new, old, stale)
    except BaseException:
        if not any(old.glob("*")):  # otherwise the undoing was cut short, and these are the only copies
            shutil.rmtree(stage, ignore_errors=True)
        raise
    for finished in folder.glob(f"{STAGING}*"):  # also those of saves that were killed
        shutil.rmtree(finished, ignore_errors=True)


def _swap(folder: Path, new: Path, old: Path, stale: Collection[str]) -> None:
    """The config leaves first and arrives last, so that a folder caught between two checkpoints loads as neither."""
    arriving = sorted(os.listdir(new), key=lambda name: name == CONFIG)
    leaving = sorted({*arriving, *stale}, key=lambda name: name != CONFIG)
    for name in leaving:
        if Path(name).suffix and (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder.")
    for name in arriving:
        with (new / name).open("rb+") as file:
            os.fsync(file.fileno())
    # Renames move a link and not its target, which may be another checkpoint's file or the Hub cache's.
    moves = [(folder / name, old / name) for name in leaving if os.path.lexists(folder / name)]
    moves += [(new / name, folder / name) for name in arriving]
    try:
        for source, target in moves:
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(moves):
            if not os.path.lexists(source):
                os.replace(target, source)
        raise
