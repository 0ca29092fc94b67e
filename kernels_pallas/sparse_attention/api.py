"""What the kernel report says of sparse attention."""

from typing import Any

from kernels_pallas.backend import Choice, choose_if_suited


def select(request: str, device: Any, *, reach: int) -> Choice:
    """`reach` is the longest sequence in which a query still sees every token."""
    reason = f"no kernel chooses or gathers tokens, as a step does once a sequence in it is longer than {reach:,}"
    return choose_if_suited("sparse_attention", request, device, reason)
