"""The settings from which a layer works out its cache group and its kernels."""

import dataclasses

import jax.numpy as jnp

from jaxinfer.core.limits import MAX_PAGE_SIZE
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import check_count
from jaxinfer.parallel.rules import MeshShape, divisors

PAGE_SIZE = 64
KV_CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3")  # the last two are the same, as in vLLM


@dataclasses.dataclass(frozen=True)
class StepOptions:
    hidden_size: int
    dtype: jnp.dtype
    platform: str
    mesh: MeshShape
    page_size: int = PAGE_SIZE
    dcp_interleave: int = 1
    kv_cache_dtype: str = "auto"

    @property
    def has_fp8_pages(self) -> bool:
        return self.kv_cache_dtype != "auto"

    def __post_init__(self) -> None:
        check_kv_cache_dtype(self.kv_cache_dtype)
        for name in ("page_size", "dcp_interleave"):
            object.__setattr__(self, name, check_count(name, getattr(self, name), maximum=MAX_PAGE_SIZE))
        if self.page_size % self.dcp_interleave:
            raise ValueError(
                f"dcp_interleave={self.dcp_interleave} does not divide page_size={self.page_size}. "
                f"It can be {divisors(self.page_size)}."
            )


def check_kv_cache_dtype(name: object) -> None:
    if not isinstance(name, str) or name not in KV_CACHE_DTYPES:
        raise ValueError(f"kv_cache_dtype={quoted(name)} must be 'auto', for the model's dtype, or 'fp8'.")
