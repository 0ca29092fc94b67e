"""The kinds of cache group. Each spec answers for itself, so nothing else asks which kind it has."""

import abc
import dataclasses
import math
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.cache.options import StepOptions
from jaxinfer.parallel.rules import HeadSplit, MeshShape, Split
from kernels_pallas.paged_attention import TokenSplit, storage_dtype

Length = TypeVar("Length", int, jax.Array)


class GroupSpec(abc.ABC):
    """Layers with equal specs form a group, and share its block table."""

    kind: ClassVar[str]
    next_tokens: ClassVar[int] = 0  # how many tokens after a position its entry depends on
    dcp_size: int  # the number of ranks over which a sequence's tokens are split

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.kind}, block_tokens={self.block_tokens}, dcp_size={self.dcp_size})"

    @property
    @abc.abstractmethod
    def block_tokens(self) -> int | None:
        """The tokens in a block, or None if one block sums up a whole sequence."""

    @abc.abstractmethod
    def dcp_problem(self, mesh: MeshShape) -> str | None:
        """Why its `dcp_size` is wrong on this mesh, if it is."""

    @abc.abstractmethod
    def blocks_for(self, length: Length) -> Length:
        """The columns of the block table that a sequence of `length` tokens has reached."""

    def first_live(self, length: Length) -> Length | int:
        """The first column that later tokens can read. The blocks before it, as behind a window, are freed."""
        return 0

    def most_held(self, max_model_len: int, prompt_length: int, step: int) -> int:
        """The tokens to have room for, in a sequence that has one prompt and then grows by up to `step` at a time."""
        return max_model_len

    def full_blocks(self, length: Length) -> Length:
        """The first so many are never written again, so sequences can share them."""
        return length // self.block_tokens if self.block_tokens else length * 0

    @abc.abstractmethod
    def fill(self, length: int, num_blocks: int) -> np.ndarray:
        """[dcp_size, num_blocks]: how full a sequence's first blocks are on each rank, from 0 to 1."""

    @abc.abstractmethod
    def block_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The arrays in one block of one layer, on one device."""

    @abc.abstractmethod
    def block_splits(self) -> dict[str, tuple[Split | None, ...]]:
        """For each axis of those arrays, how the devices' parts lie side by side."""

    @abc.abstractmethod
    def distinct_splits(self) -> list[Split]:
        """The splits whose parts differ, for the placement report. Over the other mesh axes a block is repeated."""

    @abc.abstractmethod
    def pool_size(self, num_seqs: int, max_model_len: int, num_pages: int | None, num_snapshots: int) -> int:
        """The blocks in the pool."""

    @abc.abstractmethod
    def bytes_per_step(self, length: int) -> int:
        """The least that one layer moves on one device to decode a token after `length` others."""

    @property
    def block_bytes(self) -> int:
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in self.block_shapes().values())


@dataclasses.dataclass(frozen=True, repr=False)
class PagedAttentionSpec(GroupSpec):
    """Keys and values of full attention. A block is a page on each DCP rank."""

    kind: ClassVar[str] = "full_attention"
    heads: HeadSplit
    head_dim: int
    options: StepOptions
    dcp_size: int
    latent: bool = dataclasses.field(default=False, kw_only=True)  # if so, one entry is both the key and the value

    def dcp_problem(self, mesh: MeshShape) -> str | None:
        if self.dcp_size == mesh.dcp:
            return None
        return f"dcp_size={self.dcp_size}, and its pages are split over the mesh's dcp={mesh.dcp}"

    @property
    def block_tokens(self) -> int:
        return self.options.page_size * self.dcp_size

    @property
    def page_tokens(self) -> int:
        """One rank's share of a block."""
        return self.block_tokens // self.dcp_size

    @property
    def ranks(self) -> Split:
        return self.options.mesh.split("page tokens", self.block_tokens)

    @property
    def token_split(self) -> TokenSplit:
        return TokenSplit(self.dcp_size, self.options.dcp_interleave)

    def place(self) -> dict[str, Any]:
        """Which tokens are this device's, as the attention ops take it."""
        return {"split": self.token_split, "rank": self.ranks.index()}

    def blocks_for(self, length: Length) -> Length:
        return (length + self.block_tokens - 1) // self.block_tokens

    def fill(self, length: int, num_blocks: int) -> np.ndarray:
        on_rank = np.asarray(self.token_split.count_on_rank(jnp.full(self.dcp_size, length), jnp.arange(self.dcp_size)))
        return np.clip(on_rank[:, None] / self.page_tokens - np.arange(num_blocks), 0, 1)

    def block_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        shape = (1 if self.latent else 2, self.heads.local_keys, self.page_tokens, self.head_dim)
        dtype = jnp.float8_e4m3fn if self.options.has_fp8_pages else self.options.dtype
        return {"pages": jax.ShapeDtypeStruct(shape, storage_dtype(dtype, self.options.platform))}

    def block_splits(self) -> dict[str, tuple[Split | None, ...]]:
        return {"pages": (None, self.heads.heads, self.ranks, None)}

    def distinct_splits(self) -> list[Split]:
        keys, ways = self.heads.keys, self.heads.keys.count // self.heads.local_keys
        return [self.ranks, dataclasses.replace(keys, ways=ways)]

    def pool_size(self, num_seqs: int, max_model_len: int, num_pages: int | None, num_snapshots: int) -> int:
        return num_seqs * self.blocks_for(max_model_len) if num_pages is None else num_pages

    def bytes_per_step(self, length: int) -> int:
        return self.block_bytes // self.page_tokens * length // self.dcp_size


@dataclasses.dataclass(frozen=True, repr=False)
class LatentAttentionSpec(PagedAttentionSpec):
    """Each token's latent and rotary key, which all heads share. DCP splits its tokens, as in full attention."""

    kind: ClassVar[str] = "latent_attention"


@dataclasses.dataclass(frozen=True, repr=False)
class SparseAttentionSpec(PagedAttentionSpec):
    """The pages of full attention, and beside each one a page of the indexer's keys, with a slot for each token."""

    kind: ClassVar[str] = "sparse_attention"
    index_dim: int
    index_stride: int  # the indexer scores one key in so many
    reach: int  # the most tokens that a query reads

    def index_place(self) -> dict[str, Any]:
        """Those keys are dealt out a page at a time. Dealt one by one, all that are scored could fall to one rank."""
        return {"split": TokenSplit(self.dcp_size, self.page_tokens), "rank": self.ranks.index()}

    def block_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        dtype = storage_dtype(self.options.dtype, self.options.platform)  # never FP8, which would change the choice
        keys = jax.ShapeDtypeStruct((self.page_tokens, self.index_dim), dtype)
        return super().block_shapes() | {"index_pages": keys}

    def block_splits(self) -> dict[str, tuple[Split | None, ...]]:
        return super().block_splits() | {"index_pages": (self.ranks, None)}

    def bytes_per_step(self, length: int) -> int:
        of_indexer = self.index_dim * self.options.dtype.itemsize
        scored = length // self.index_stride if length > self.reach else 0
        of_heads = self.block_bytes // self.page_tokens - of_indexer
        return (of_heads * min(length, self.reach) + of_indexer * scored) // self.dcp_size


@dataclasses.dataclass(frozen=True, repr=False)
class SlidingAttentionSpec(PagedAttentionSpec):
    """Keys and values of the last `window` tokens. They are few, so DCP splits their heads and not their tokens."""

    kind: ClassVar[str] = "sliding_attention"
    window: int

    def dcp_problem(self, mesh: MeshShape) -> str | None:
        if self.dcp_size == 1:
            return None
        return f"dcp_size={self.dcp_size}, and it must be 1: a window's tokens are not split"

    @property
    def block_tokens(self) -> int:
        """As many as in a block of full attention, so that a shared prefix ends at the same column of each table."""
        return self.options.page_size * self.options.mesh.dcp

    @property
    def ranks(self) -> Split:
        return Split("page tokens", self.block_tokens)

    def first_live(self, length: Length) -> Length:
        return (length >= self.window) * ((length - self.window + 1) // self.block_tokens)

    def most_held(self, max_model_len: int, prompt_length: int, step: int) -> int:
        """A prompt gets all its blocks before it is prefilled. After that, the window may start inside a block."""
        return min(max_model_len, max(prompt_length, self.block_tokens - 1 + self.window - 1 + step))

    def bytes_per_step(self, length: int) -> int:
        return super().bytes_per_step(min(length, self.window))


@dataclasses.dataclass(frozen=True, repr=False)
class DraftAttentionSpec(PagedAttentionSpec):
    """Keys and values of an MTP head. They run ahead of the model's, so they have a table of their own."""

    kind: ClassVar[str] = "draft_attention"
    next_tokens: ClassVar[int] = 1


@dataclasses.dataclass(frozen=True, repr=False)
class RecurrentSpec(GroupSpec):
    """A recurrent state and the last inputs of its convolution, in f32. A block is a slot for one sequence.

    The state sums up every token, so it has no token axis for DCP to split.
    """

    kind: ClassVar[str] = "recurrent"
    heads: Split
    head_shape: tuple[int, ...]  # of one head's state
    window_shape: tuple[int, int]  # [taps - 1, one device's channels]
    dcp_size: int = 1

    def __post_init__(self) -> None:
        if not self.window_shape[0]:
            raise ValueError("A cache is not implemented for a convolution of one tap, as with conv_kernel=1.")

    def dcp_problem(self, mesh: MeshShape) -> str | None:
        if self.dcp_size == 1:
            return None
        return f"dcp_size={self.dcp_size}, and it must be 1: a recurrent state has no token axis to split"

    @property
    def block_tokens(self) -> None:
        return None

    def blocks_for(self, length: Length) -> Length:
        return (length > 0) * 1

    def fill(self, length: int, num_blocks: int) -> np.ndarray:
        return np.full((self.dcp_size, num_blocks), float(length > 0))

    def block_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            "states": jax.ShapeDtypeStruct((self.heads.local, *self.head_shape), jnp.float32),
            "windows": jax.ShapeDtypeStruct(self.window_shape, jnp.float32),
        }

    def block_splits(self) -> dict[str, tuple[Split | None, ...]]:
        return {"states": (self.heads,), "windows": (None, self.heads)}

    def distinct_splits(self) -> list[Split]:
        return [self.heads]

    def pool_size(self, num_seqs: int, max_model_len: int, num_pages: int | None, num_snapshots: int) -> int:
        return num_seqs + num_snapshots

    def bytes_per_step(self, length: int) -> int:
        return 2 * self.block_bytes  # read and written


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class NgramRecurrentSpec(RecurrentSpec):
    """A slot that also has the last tokens, and the last inputs of the convolution over their n-gram embeddings."""

    kind: ClassVar[str] = "ngram_recurrent"
    num_tokens: int
    inputs_shape: tuple[int, int]  # [tokens, channels]

    def block_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return super().block_shapes() | {
            "ngram_tokens": jax.ShapeDtypeStruct((self.num_tokens, 1), jnp.int32),
            "ngram_inputs": jax.ShapeDtypeStruct(self.inputs_shape, jnp.float32),
        }

    def block_splits(self) -> dict[str, tuple[Split | None, ...]]:
        return super().block_splits() | {"ngram_tokens": (), "ngram_inputs": ()}
