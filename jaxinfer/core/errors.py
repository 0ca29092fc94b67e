"""The kinds of refusal that a program may want to tell apart. Each is a ValueError, as every other refusal is."""


class RequestError(ValueError):
    """A call's own input cannot be served: a prompt, a conversation, a sampling setting or a count."""


class CheckpointError(ValueError):
    """A checkpoint's files cannot be found, read or written, or describe a model that is not implemented."""


class EngineClosed(ValueError):
    """The `LLM` has been closed."""
