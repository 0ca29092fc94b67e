"""These use the sizes of the engine's tests, and so share their programs."""

from tests.engine.conftest import engine, tokenizer  # noqa: F401
