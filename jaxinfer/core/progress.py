"""Progress bars, for a terminal or a notebook."""

import sys
import warnings

from tqdm import TqdmWarning

with warnings.catch_warnings():  # in a notebook without ipywidgets, a bar of text does as well
    warnings.simplefilter("ignore", TqdmWarning)
    from tqdm.auto import tqdm as ProgressBar  # noqa: F401


def shows_bar(progress: bool | None = None) -> bool:
    """As the caller asks, or else if standard error goes to a person and not to a log."""
    if progress is not None:
        return progress
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
