"""Warnings that point at the user's own line."""

import inspect
import os
import traceback
import warnings

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn(message: str) -> None:
    """Names the line that called into jaxinfer, however many of its frames, or of JAX's, lie in between."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    outermost = max(level for level, frame in enumerate(frames, 1) if frame.f_code.co_filename.startswith(_PACKAGE))
    warnings.warn(message, stacklevel=outermost + 1)
