"""Keeps compiled programs on disk between runs of the command."""

import os
import tempfile
from pathlib import Path

import jax

from jaxinfer.core.warning import warn


def enable_compilation_cache() -> None:
    """Uses JAX_COMPILATION_CACHE_DIR if it is set, and else jaxinfer's folder in the user's cache."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not folder:
        folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxinfer")
    try:
        if "://" not in folder:
            Path(folder).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warn(
            f"The compilation cache {folder} cannot be written ({error.strerror}), so every run compiles anew. "
            "Set JAX_COMPILATION_CACHE_DIR to another folder."
        )
        jax.config.update("jax_compilation_cache_dir", None)
        return
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # the small programs add up
