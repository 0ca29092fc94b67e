"""The cache pytree: for each group of layers, its pools and who holds their blocks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from jaxinfer.cache import allocator
from jaxinfer.cache.options import StepOptions
from jaxinfer.cache.specs import GroupSpec
from jaxinfer.core import display
from jaxinfer.core.devices import format_bytes
from jaxinfer.core.validation import is_traced
from jaxinfer.parallel.rules import partition

Pool = dict[str, jax.Array]  # one layer's arrays, each [blocks, ...]


@struct.dataclass
class Group:
    spec: GroupSpec = struct.field(pytree_node=False)
    blocks: Any  # Blocks or, in the engine, a bare BlockTable
    pools: dict[int, Pool]  # by layer

    def __repr__(self) -> str:
        return f"Group({self.spec!r}, {len(self.pools)} layers)"


@struct.dataclass
class Cache:
    """All that a model remembers of its sequences: keys and values, and any recurrent state.

    Get one from `ji.init_cache`. It is a pytree, and no call changes or donates it, so to fork a cache, keep the old
    value. To update one in place, donate it in your own `jit`.

    Layers that store the same kind of thing form a group. Each group hands out its memory in blocks: a page of tokens
    for attention, or one slot for a sequence's recurrent state. A cache, a group and a group's spec are frozen
    dataclasses.

    Attributes:
        groups: A dict of the groups that the model has, among "full_attention", "sliding_attention",
            "latent_attention", "sparse_attention", "recurrent" and "ngram_recurrent". A further group of the same kind
            is numbered, as in "full_attention_2". A `Generation` that drafts with a multi-token prediction head also
            has "draft_attention". A group's `.spec.dcp_size` is the number of devices that its tokens are split over,
            and `ji.check_cache` and the steps refuse a spec that has been given another.
        lengths: `[sequences]`, the number of tokens that are cached for each.
        max_model_len: The most tokens in one sequence.
        options: The static settings that it was laid out with. Their contents are for internal use.
    """

    groups: dict[str, Group]
    lengths: Int[Array, " seqs"]
    max_model_len: int = struct.field(pytree_node=False)
    options: StepOptions = struct.field(pytree_node=False)

    @property
    def page_size(self) -> int:
        """The number of tokens in a page."""
        return self.options.page_size

    def _with_blocks(self, blocks_of: Callable[[str, Group], allocator.BlockTable]) -> "Cache":
        groups = {name: dataclasses.replace(each, blocks=blocks_of(name, each)) for name, each in self.groups.items()}
        return dataclasses.replace(self, groups=groups)

    def __repr__(self) -> str:
        sizes = f"lengths={display.brief(self.lengths)}, max_model_len={self.max_model_len}, page_size={self.page_size}"
        return f"Cache(groups={list(self.groups)}, {sizes})"

    def _repr_html_(self) -> str:
        header = ["group", "layers", "tokens in a block", "DCP size", "blocks in use", "on each device"]
        table = display.Table(header, map(_group_row, self.groups, self.groups.values()), len(self.groups))
        return display.card("Cache", display.fields_of(self, "lengths", "max_model_len", "page_size"), table)


def _group_row(name: str, group: Group) -> list[object]:
    spec, ref_counts = group.spec, group.blocks.ref_counts
    row = [name, len(group.pools), spec.block_tokens or "all, summed up", spec.dcp_size]
    if not display.readable(ref_counts, ndim=1):
        return [*row, "?", "?"]
    size = len(ref_counts) * sum(map(bool, group.pools.values())) * spec.block_bytes
    return [*row, f"{np.count_nonzero(np.asarray(ref_counts))} of {len(ref_counts)}", format_bytes(size)]


@dataclasses.dataclass(frozen=True)
class CacheLayout:
    """A cache's shape, before any memory is taken."""

    layer_specs: tuple[GroupSpec | None, ...]  # None for a layer with no mixer
    num_seqs: int
    max_model_len: int
    options: StepOptions
    num_pages: int | None = None  # None: enough for every sequence at the maximum length
    num_snapshots: int = 0  # recurrent states kept for the prefix cache
    borrowing_layers: tuple[int, ...] = ()  # these read the pool of an earlier layer of their group, and have none
    window_pages: int | None = None  # in the place of `num_pages`, for the groups that free blocks as they go
    growth: tuple[int, int] | None = None  # the longest prompt and the largest step after it, where both are known

    @property
    def spec_by_layer(self) -> dict[int, GroupSpec]:
        return {layer: spec for layer, spec in enumerate(self.layer_specs) if spec}

    @functools.cached_property
    def group_names(self) -> dict[GroupSpec, str]:
        """The first spec of a kind is named after it, and further ones are numbered: `full_attention_2`."""
        names: dict[GroupSpec, str] = {}
        for spec in dict.fromkeys(self.spec_by_layer.values()):
            earlier = sum(other.kind == spec.kind for other in names)
            names[spec] = f"{spec.kind}_{earlier + 1}" if earlier else spec.kind
        return names

    def pool_size(self, spec: GroupSpec) -> int:
        length = spec.most_held(self.max_model_len, *self.growth) if self.growth else self.max_model_len
        num_pages = self.window_pages if self.window_pages and spec.first_live(self.max_model_len) else self.num_pages
        return spec.pool_size(self.num_seqs, length, num_pages, self.num_snapshots)

    @property
    def pool_specs(self) -> list[GroupSpec]:
        return [spec for layer, spec in self.spec_by_layer.items() if layer not in self.borrowing_layers]

    @property
    def device_bytes(self) -> int:
        return sum(self.pool_size(spec) * spec.block_bytes for spec in self.pool_specs)

    def empty_cache(self) -> Cache:
        """One device's part of it."""
        groups: dict[str, Group] = {}
        for layer, spec in self.spec_by_layer.items():
            size, name = self.pool_size(spec), self.group_names[spec]
            if name not in groups:
                blocks = allocator.all_free(self.num_seqs, spec.blocks_for(self.max_model_len), size)
                groups[name] = Group(spec, blocks, {})
            shapes = {} if layer in self.borrowing_layers else spec.block_shapes()
            groups[name].pools[layer] = {
                array: jnp.zeros((size, *block.shape), block.dtype) for array, block in shapes.items()
            }
        return Cache(groups, jnp.zeros(self.num_seqs, jnp.int32), self.max_model_len, self.options)


def check_is_cache(cache: Any) -> None:
    if not isinstance(cache, Cache):
        raise ValueError(f"Expected a Cache, as from ji.init_cache, not a {type(cache).__name__}.")


def cache_partition(cache: Cache) -> Cache:
    """The cache with a PartitionSpec in the place of each array. Only the pools are split: all ranks share a table."""
    whole = jax.tree.map(lambda _: PartitionSpec(), cache)
    for group in whole.groups.values():
        for pool in group.pools.values():
            pool.update({name: partition((None, *group.spec.block_splits()[name])) for name in pool})
    return whole


def sequence_mask(name: str, mask: Any, cache: Cache) -> Any:
    mask = jnp.asarray(mask) if is_traced(mask) else np.asarray(mask)
    if mask.dtype != bool or mask.shape != cache.lengths.shape:
        raise ValueError(
            f"{name} must be {len(cache.lengths)} booleans, one for each sequence of the cache, "
            f"not {mask.dtype} of shape {list(mask.shape)}."
        )
    return mask


def release_sequences(cache: Cache, mask: Any) -> Cache:
    """Empties some sequences of a cache and frees their blocks, so that their rows can take new prompts.

    Args:
        cache: A `Cache`. It is not changed.
        mask: `[sequences]` of booleans, true for those to empty.

    Returns:
        The new `Cache`.

    Example:
        >>> cache = ji.init_cache(model, num_seqs=2, max_model_len=128)
        >>> cache, out = ji.prefill(model, cache, [[5, 6, 7], [8, 9]])
        >>> ji.release_sequences(cache, [True, False]).lengths.tolist()
        [0, 2]
    """
    check_is_cache(cache)
    mask = sequence_mask("mask", mask, cache)

    def release(_: str, group: Group) -> allocator.Blocks:
        return group.blocks.drop(mask[:, None]).replace(num_held=jnp.where(mask, 0, group.blocks.num_held))

    return dataclasses.replace(cache._with_blocks(release), lengths=jnp.where(mask, 0, cache.lengths))


def drop_dead_blocks(cache: Cache) -> Cache:
    """Frees what lies before each group's live range. It follows the commit, since a draft may be rejected."""

    def trim(_: str, group: Group) -> allocator.BlockTable:
        if isinstance(first := group.spec.first_live(cache.lengths), int):
            return group.blocks
        return group.blocks.drop(jnp.arange(group.blocks.table.shape[1]) < first[:, None])

    return cache._with_blocks(trim)
