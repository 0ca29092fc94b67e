"""The kinds of refusal that a program may want to tell apart. Each is a ValueError, as every other refusal is."""


class RequestError(ValueError):
    """A `ValueError` for a call whose own input is at fault, such as a prompt, a conversation or a sampling setting.

    Example:
        >>> try:
        ...     ji.SamplingParams(top_p=2)
        ... except ji.RequestError as error:
        ...     print(error)
        top_p=2 must be above 0 and at most 1.
    """


class CheckpointError(ValueError):
    """A `ValueError` for a checkpoint that cannot be found, read or written, or whose model is not implemented."""


class EngineClosed(ValueError):
    """A `ValueError` for a request to an `LLM` that has been closed."""
