"""Keeps the engine's compiled programs on disk, under a key that takes no tracing.

JAX's own cache finds a program by its lowered text, so each new process would still trace and lower every kernel. Here
the key is all that the text follows from: jaxinfer's source, the settings of JAX and XLA, and the arguments' types.
"""

import dataclasses
import hashlib
import importlib
import logging
import os
import pickle
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from jaxinfer.models.origin import Origin

PACKAGES = ("jaxinfer", "kernels_pallas")

logger = logging.getLogger(__name__)


class _Foreign(Exception):
    """A program holds something that its key cannot vouch for, such as a user's function."""


def _digest_source(root: Path) -> list[bytes]:
    files = sorted(file for package in PACKAGES for file in (root / package).rglob("*.py") if file.is_file())
    return [hashlib.sha256(file.read_bytes()).digest() for file in files]


_SOURCE = _digest_source(Path(__file__).parents[2])  # as it was imported, since it may be edited meanwhile


@dataclasses.dataclass(frozen=True)
class Entry:
    """A program's place in the cache, which may be empty."""

    file: Path
    device: Any
    arguments: Any  # their tree structure

    @staticmethod
    def find(name: str, arguments: tuple[Any, ...], settings: Mapping[str, Any], device: Any) -> "Entry | None":
        """None if JAX has no cache in a local folder, or the program has a mesh or code from elsewhere."""
        if not (folder := _folder()) or not _SOURCE:  # an installation may have only bytecode
            return None
        leaves, structure = jax.tree.flatten((arguments, {}))
        types = [(leaf.shape, leaf.dtype, leaf.weak_type) for leaf in leaves]
        machine = device.id, device.device_kind, getattr(device, "core_count", 0), device.client.platform_version
        setup = jax.__version__, jax.lib.__version__, sorted(jax.config.values.items()), os.environ.get("XLA_FLAGS")
        try:
            key = repr((_SOURCE, machine, setup, name, _describe((structure, types, settings))))
        except _Foreign:
            return None
        return Entry(folder / f"{name}-{hashlib.sha256(key.encode()).hexdigest()}", device, structure)

    def load(self) -> Any:
        """None if it has to be compiled."""
        if not os.path.exists(self.file):
            return None
        importlib.import_module("jax.experimental.mosaic.gpu")  # which tells XLA how to launch the kernels
        try:
            executable, results = pickle.loads(self.file.read_bytes())
            return deserialize_and_load(executable, self.arguments, results, self.device.client, [self.device])
        except Exception as error:
            logger.warning("The cached program %s cannot be read, so it is compiled again: %r", self.file, error)
            return None

    def store(self, compiled: Any) -> None:
        try:
            executable, _, results = serialize(compiled)
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.file.parent) as folder:  # so that nobody reads half a file
                (new := Path(folder, "new")).write_bytes(pickle.dumps((executable, results)))
                new.replace(self.file)
        except Exception as error:
            logger.warning("The program %s cannot be cached: %r", self.file, error)


def _folder() -> Path | None:
    """None also where JAX's cache has a limit, since nothing here is ever evicted."""
    settings = jax.config.values
    folder, is_unlimited = settings["jax_compilation_cache_dir"], settings["jax_compilation_cache_max_size"] == -1
    is_local = folder and "://" not in folder
    return Path(folder, "programs") if is_local and is_unlimited and settings["jax_enable_compilation_cache"] else None


def _describe(value: Any) -> Any:
    """As nested lists, whose `repr` is whole and the same in every process."""
    if isinstance(value, Origin):  # no program depends on it
        return None
    if value is None or isinstance(value, bool | int | float | str | np.dtype | np.generic):
        return repr(value)
    if isinstance(value, jax.tree_util.PyTreeDef):
        return [_describe(value.node_data()), *map(_describe, value.children())]
    if isinstance(value, type):
        if value.__module__.partition(".")[0] not in (*PACKAGES, "builtins"):
            raise _Foreign
        return f"{value.__module__}.{value.__qualname__}"
    if dataclasses.is_dataclass(value):
        return [_describe(type(value)), *(_describe(getattr(value, each.name)) for each in dataclasses.fields(value))]
    if isinstance(value, tuple | list | dict):
        return [_describe(type(value)), *map(_describe, value.items() if isinstance(value, dict) else value)]
    raise _Foreign
