"""The kinds of cache group. Each spec answers for itself, so nothing else asks which kind it has."""

import abc
import dataclasses
import math
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp

from kernels_pallas.paged_attention import TokenSplit, storage_dtype

Length = TypeVar("Length", int, jax.Array)


@dataclasses.dataclass(frozen=True)
class CacheOptions:
    """What a mixer needs to know to describe its group."""

    page_size: int
    dtype: jnp.dtype
    platform: str
    split: TokenSplit = dataclasses.field(default_factory=TokenSplit)


class GroupSpec(abc.ABC):
    """Layers with equal specs form a group, and share its block table."""

    name: ClassVar[str]

    @property
    @abc.abstractmethod
    def dcp_size(self) -> int:
        """The number of ranks over which a sequence's tokens are split."""

    @abc.abstractmethod
    def blocks_for(self, length: Length) -> Length:
        """The blocks that hold a sequence of `length` tokens."""

    @abc.abstractmethod
    def block_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The arrays in one block of one layer, on one rank."""

    @abc.abstractmethod
    def pool_size(self, num_seqs: int, max_model_len: int, num_pages: int | None) -> int:
        """The blocks in the pool."""

    @abc.abstractmethod
    def bytes_per_step(self, length: int) -> int:
        """The least that one layer moves to decode a token after `length` others."""

    @property
    def block_bytes(self) -> int:
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in self.block_shapes().values())


@dataclasses.dataclass(frozen=True)
class PagedAttentionSpec(GroupSpec):
    """Keys and values of full attention. A block is a page on each DCP rank."""

    name: ClassVar[str] = "full_attention"
    kv_heads: int
    head_dim: int
    options: CacheOptions

    @property
    def dcp_size(self) -> int:
        return self.options.split.size

    def blocks_for(self, length: Length) -> Length:
        block_tokens = self.options.page_size * self.dcp_size
        return (length + block_tokens - 1) // block_tokens

    def block_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        shape = (2, self.kv_heads, self.options.page_size, self.head_dim)
        return {"pages": jax.ShapeDtypeStruct(shape, storage_dtype(self.options.dtype, self.options.platform))}

    def pool_size(self, num_seqs: int, max_model_len: int, num_pages: int | None) -> int:
        return num_seqs * self.blocks_for(max_model_len) if num_pages is None else num_pages

    def bytes_per_step(self, length: int) -> int:
        return self.block_bytes // self.options.page_size * length


@dataclasses.dataclass(frozen=True)
class RecurrentSpec(GroupSpec):
    """A recurrent state and the last inputs of its convolution, in f32. A block is a slot for one sequence.

    The state sums up every token, so it has no token axis for DCP to split.
    """

    name: ClassVar[str] = "recurrent"
    state_shape: tuple[int, ...]
    window_shape: tuple[int, int]  # [taps - 1, channels]

    @property
    def dcp_size(self) -> int:
        return 1

    def blocks_for(self, length: Length) -> Length:
        return (length > 0) * 1

    def block_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            "states": jax.ShapeDtypeStruct(self.state_shape, jnp.float32),
            "windows": jax.ShapeDtypeStruct(self.window_shape, jnp.float32),
        }

    def pool_size(self, num_seqs: int, max_model_len: int, num_pages: int | None) -> int:
        return num_seqs

    def bytes_per_step(self, length: int) -> int:
        return 2 * self.block_bytes  # read and written
