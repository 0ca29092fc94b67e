"""Warnings that point at the user's own line."""

import inspect
import traceback
import warnings


def warn(message: str) -> None:
    """Names the line that called into jaxinfer, however many of its frames, or of JAX's, lie in between."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames)
    outermost = max(level for level, package in enumerate(packages, 1) if package == "jaxinfer")
    warnings.warn(message, stacklevel=outermost + 1)
