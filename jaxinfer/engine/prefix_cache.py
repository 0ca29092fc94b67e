"""Finds the blocks that earlier requests left behind for a prefix.

It is a tree with a node for each full page. A node is filed in its parent's dict under its tokens, so a lookup is a
chain of hashes that also compares the tokens, and a collision confuses nothing. Under a node hang its resume
points: places within the next page, each with the partly filled page and a snapshot of recurrent state.
"""

import collections
import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from jaxinfer.cache.allocator import NO_BLOCK
from jaxinfer.cache.groups import CacheLayout
from jaxinfer.engine.block_pool import BlockPools
from jaxinfer.text.pairs import common_length

Key = tuple[int, ...]
BRANCHES_COMPARED = 16  # the newest of a node's; a root may have thousands
PAGELESS_NODES = 2**14  # with no attention, no pool bounds the tree


@dataclasses.dataclass(eq=False, repr=False)
class Entry:
    """A node or a resume point."""

    filed_in: dict[Key, "Entry"]
    key: Key  # the tokens since the parent, and those after them that the blocks depend on
    length: int
    blocks: dict[str, int]  # by group name; a node may lose the page of a group that has moved past it
    children: dict[Key, "Entry"] = dataclasses.field(default_factory=dict)
    resume_points: dict[Key, "Entry"] = dataclasses.field(default_factory=dict)
    users: int = 0  # running sequences whose path it is on


class Hit(NamedTuple):
    length: int
    path: list[Entry]
    resume_point: Entry | None
    seen: int  # how far earlier sequences agree with this one, whether or not it can resume there


@dataclasses.dataclass(eq=False)
class PrefixLease:
    """A running sequence's part of the tree."""

    row: int
    path: list[Entry]
    resume_points: list[Entry] = dataclasses.field(default_factory=list)
    snapshot: dict[str, int] = dataclasses.field(default_factory=dict)  # by group: one taken early, and not yet filed


class WindowPages:
    """The entries that have a page of a window's group, in the order in which they give it up.

    A hit needs only the window behind it. So pages that were merely passed go first, and then those behind the places
    where sequences began, branched or ended, least recently used first.
    """

    def __init__(self) -> None:
        self.passed: collections.OrderedDict[Entry, None] = collections.OrderedDict()
        self.resumable: collections.OrderedDict[Entry, None] = collections.OrderedDict()

    def keep(self, entry: Entry) -> None:
        self.forget(entry)
        self.resumable[entry] = None

    def forget(self, entry: Entry) -> None:
        self.passed.pop(entry, None)
        self.resumable.pop(entry, None)


class PrefixCache:
    def __init__(self, pools: BlockPools, layout: CacheLayout, max_snapshots: int) -> None:
        self._pools = pools
        self._paged = {name: pool for name, pool in pools.items() if pool.spec.block_tokens}
        self._recurrent = {name: pool for name, pool in pools.items() if name not in self._paged}
        self._span = layout.options.page_size * layout.options.mesh.dcp
        self._max_snapshots, self._num_slots = max_snapshots, layout.num_seqs + layout.num_snapshots
        self._num_early, self._max_early = 0, min(max_snapshots, layout.num_snapshots) - 1
        self.next_tokens = max(spec.next_tokens for spec in layout.group_names)
        self._root = Entry({}, (), 0, {})
        self._leases: dict[PrefixLease, None] = {}
        # Least recently used first. An entry is always older than its parent, so the tree shrinks from its leaves.
        self._evictable: collections.OrderedDict[Entry, None] = collections.OrderedDict()
        self._snapshots: collections.OrderedDict[Entry, None] = collections.OrderedDict()
        self._windows = {
            name: WindowPages() for name, pool in self._paged.items() if pool.spec.first_live(layout.max_model_len)
        }

    @property
    def needs_snapshots(self) -> bool:
        """If so, a resume point can only be made at the length that the sequence has now."""
        return bool(self._recurrent)

    def match(self, tokens: list[int], limit: int) -> Hit:
        """The longest prefix, of at most `limit` tokens, that every group can serve."""
        nodes = [self._root]
        while (stop := nodes[-1].length + self._span) <= limit:
            if (child := nodes[-1].children.get(self._key(tokens, nodes[-1], stop))) is None:
                break
            nodes.append(child)
        seen = min(self._agreement(tokens, nodes[-1]), limit)
        for depth, node in reversed(list(enumerate(nodes))):
            lengths = range(min(node.length + self._span - 1, limit), node.length - 1, -1) if node.resume_points else ()
            for length in lengths:
                point = node.resume_points.get(self._key(tokens, node, length))
                if point and self._is_whole(hit := Hit(length, nodes[1 : depth + 1], point, seen)):
                    return hit
            if not self.needs_snapshots and self._is_whole(hit := Hit(node.length, nodes[1 : depth + 1], None, seen)):
                return hit
        return Hit(0, [], None, seen)

    def spared_by(self, hit: Hit) -> dict[str, int]:
        """The hit's columns that take no available block: those that are dead, or that a running sequence holds."""
        return {
            name: len(hit.path) - int(np.count_nonzero(pool.holders[self._live_pages(hit, name)] == 0))
            for name, pool in self._paged.items()
        }

    def lease(self, row: int, hit: Hit) -> PrefixLease:
        """Gives a row the hit's full pages to share, and its own copy of each block that it will write to."""
        self._leases[lease := PrefixLease(row, list(hit.path))] = None
        for node in hit.path:
            self._use(node)
        for name, pool in self._paged.items():
            pages = self._live_pages(hit, name)
            pool.append(row, pages, dead=len(hit.path) - len(pages))
        if point := hit.resume_point:
            self._touch(point)
        self._keep_windows(lease, hit.length, point)
        self._free_slots(0)
        if point:
            # This may evict the point itself. Its blocks keep their contents until the copies are made.
            self.make_room(dict.fromkeys(point.blocks, 1))
            for name, block in point.blocks.items():
                self._pools[name].append(row, [self._pools[name].copy_of(block)])
            lease.resume_points.append(point)
        return lease

    def add_pages(self, lease: PrefixLease, tokens: list[int], length: int) -> None:
        """Files the row's full pages up to `length`. Where one is filed already, the row gives up its own for that."""
        for column in range(len(lease.path), length // self._span):
            parent = lease.path[-1] if lease.path else self._root
            key = self._key(tokens, parent, parent.length + self._span)
            node = parent.children.get(key) or self._file(parent.children, key, parent.length + self._span, {})
            for name, own in self._pages(lease, column).items():
                if name in node.blocks:
                    self._pools[name].exchange(lease.row, column, node.blocks[name])
                else:
                    node.blocks[name] = own
                    self._pools[name].pins[own] += 1
                    if name in self._windows:
                        self._windows[name].passed[node] = None
            self._use(node)
            lease.path.append(node)

    def add_resume_point(self, lease: PrefixLease, tokens: list[int], length: int, *, leaving: bool = False) -> None:
        """Makes `length` a point to resume from. A row that is `leaving` hands over its state, and others copy it."""
        column, filled = divmod(length, self._span)
        if not length or not (filled or self.needs_snapshots):
            self._keep_windows(lease, length)
            return
        parent = lease.path[column - 1] if column else self._root
        key = self._key(tokens, parent, length)
        if key not in parent.resume_points:
            # The row may go on writing to its page: nobody reads past `length`, and nobody else writes to it.
            blocks = self._pages(lease, column) if filled else {}
            if NO_BLOCK in blocks.values():  # a stop string has cut the row back to before its live range
                return
            self._free_slots(0 if lease.snapshot else 1)
            for name, pool in self._recurrent.items():
                slot = int(pool.table[lease.row, 0])
                blocks[name] = lease.snapshot[name] if lease.snapshot else slot if leaving else pool.copy_of(slot)
            self._file(parent.resume_points, key, length, blocks)
        self._touch(parent.resume_points[key])
        self._keep_windows(lease, length, parent.resume_points[key])
        lease.resume_points.append(parent.resume_points[key])

    def snapshot_early(self, lease: PrefixLease) -> None:
        """Copies the row's state for its next resume point, if there is room. The row may then go on at once."""
        if self._num_early < self._max_early and not lease.snapshot:
            self._free_slots(1)
            self._num_early += 1
            for name, pool in self._recurrent.items():
                lease.snapshot[name] = pool.copy_of(int(pool.table[lease.row, 0]))
                pool.pins[lease.snapshot[name]] += 1

    def drop_early_snapshot(self, lease: PrefixLease) -> None:
        self._num_early -= bool(lease.snapshot)
        while lease.snapshot:
            name, slot = lease.snapshot.popitem()
            self._pools[name].pins[slot] -= 1

    def release(self, lease: PrefixLease) -> None:
        self.drop_early_snapshot(lease)
        for pool in self._pools.values():
            pool.shrink(lease.row, 0, 0)
        del self._leases[lease]
        self._keep_windows(lease, len(lease.path) * self._span)
        for point in lease.resume_points:
            if point in self._evictable:
                self._evictable.move_to_end(point)
        for node in reversed(lease.path):
            node.users -= 1
            if not node.users:
                self._evictable[node] = None
        while not self._paged and len(self._evictable) > PAGELESS_NODES:
            self._remove(next(iter(self._evictable)))

    def make_room(self, counts: dict[str, int]) -> None:
        """Evicts until each group has that many free blocks. The scheduler has seen to it that they are available."""

        # A window that is short must not cost the pages of full attention. With no such pages, it evicts whole entries.
        evicting = counts.keys() - (self._windows.keys() if self._paged.keys() - self._windows.keys() else ())

        def has_room() -> bool:
            return all(self._pools[name].num_free >= counts[name] for name in evicting)

        for _ in range(len(self._evictable)):
            if has_room() or not self._evictable:
                break
            oldest = next(iter(self._evictable))
            held = [self._paged[name].holders[block] for name, block in oldest.blocks.items() if name in self._paged]
            if held and all(held):
                self._evictable.move_to_end(oldest)  # a point on the page of a running row would free nothing
            else:
                self._remove(oldest)
        for name in counts.keys() & self._windows.keys():
            self._free_window_pages(name, counts[name])

    def _free_window_pages(self, name: str, count: int) -> None:
        """A node gives up this page alone. Those of the other groups still serve the hits beyond it."""
        pool, window = self._pools[name], self._windows[name]
        while (lacking := count - pool.num_free) > 0:  # a page may be pinned twice, by a node and by a resume point
            entries = itertools.chain(window.passed, window.resumable)
            unheld = (entry for entry in entries if not pool.holders[entry.blocks[name]])
            victims = list(itertools.islice(unheld, lacking))
            assert victims, "The scheduler promised more blocks than there are."
            for entry in victims:
                if entry.length % self._span:  # a resume point
                    self._remove(entry)
                else:
                    window.forget(entry)
                    pool.pins[entry.blocks.pop(name)] -= 1

    def _keep_windows(self, lease: PrefixLease, length: int, point: Entry | None = None) -> None:
        """Marks the pages that a hit of this length needs as just used. The first also serve shorter hits."""
        for name, window in self._windows.items():
            nodes = lease.path[self._pools[name].spec.first_live(length) : length // self._span]
            for entry in (point, *reversed(nodes)):
                if entry and name in entry.blocks:
                    window.keep(entry)

    def _free_slots(self, count: int) -> None:
        """Evicts snapshots until each lease has a slot of recurrent state, and there is room for so many more."""
        most = min(self._max_snapshots, self._num_slots - len(self._leases)) - self._num_early - count
        while len(self._snapshots) > max(0, most):
            self._remove(next(iter(self._snapshots)))

    def _live_pages(self, hit: Hit, name: str) -> list[int]:
        return [node.blocks.get(name, NO_BLOCK) for node in hit.path[self._pools[name].spec.first_live(hit.length) :]]

    def _is_whole(self, hit: Hit) -> bool:
        return all(NO_BLOCK not in self._live_pages(hit, name) for name in self._paged)

    def _key(self, tokens: list[int], parent: Entry, length: int) -> Key:
        return tuple(tokens[parent.length : length + self.next_tokens])

    def _agreement(self, tokens: list[int], node: Entry) -> int:
        own = self._key(tokens, node, node.length + self._span)
        keys = [
            key
            for each in (node.children, node.resume_points)
            for key in itertools.islice(reversed(each), BRANCHES_COMPARED)
        ]
        return node.length + max([0, *(common_length(own, key) - self.next_tokens for key in keys)])

    def _pages(self, lease: PrefixLease, column: int) -> dict[str, int]:
        return {name: int(pool.table[lease.row, column]) for name, pool in self._paged.items()}

    def _file(self, where: dict[Key, Entry], key: Key, length: int, blocks: dict[str, int]) -> Entry:
        for name, block in blocks.items():
            self._pools[name].pins[block] += 1
        where[key] = Entry(where, key, length, blocks)
        return where[key]

    def _use(self, node: Entry) -> None:
        node.users += 1
        self._evictable.pop(node, None)

    def _touch(self, point: Entry) -> None:
        for queue, groups in ((self._evictable, self._paged), (self._snapshots, self._recurrent)):
            if groups.keys() & point.blocks.keys():
                queue[point] = None
                queue.move_to_end(point)

    def _remove(self, entry: Entry) -> None:
        """Removes the entry and all that hangs under it."""
        del entry.filed_in[entry.key]
        doomed = [entry]
        for each in doomed:
            doomed += [*each.children.values(), *each.resume_points.values()]
            self._evictable.pop(each, None)
            self._snapshots.pop(each, None)
            for window in self._windows.values():
                window.forget(each)
            for name, block in each.blocks.items():
                self._pools[name].pins[block] -= 1
