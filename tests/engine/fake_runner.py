"""A runner with no device. It keeps in each block what would be there, and checks every read and write of a plan."""

import collections
import itertools
import zlib

from jaxinfer.engine.plan import Prefilled, Produced, StepResults


def digests(tokens):
    """Of each prefix, from the empty one on."""
    return list(itertools.accumulate(tokens, lambda digest, token: zlib.crc32(bytes([token]), digest), initial=1))


def continuation(tokens, max_length):
    """What this model generates. Token 0 stops it."""
    new, digest = [], digests(tokens)[-1]
    while len(tokens) + len(new) < max_length and new[-1:] != [0]:
        new.append(digest % 41)
        digest = zlib.crc32(bytes(new[-1:]), digest)
    return new


class FakeRunner:
    def __init__(self, config, rng):
        self.config, self.rng = config, rng
        self.specs = {name: spec for spec, name in config.layout.group_names.items()}
        self.blocks = {name: collections.defaultdict(dict) for name in self.specs}
        self.rows, self.ended = {}, set()

    def run(self, plan):
        for name, copies in plan.copies.items():
            for source, target in copies:
                self.blocks[name][target] = dict(self.blocks[name][source])
        self.rows |= {work.row: list(work.request.tokens) for work in plan.arrivals}
        self.ended -= {work.row for work in plan.arrivals}
        self.tables = {name: each.table.tolist() for name, each in plan.tables.items()}
        self.holders = {name: collections.Counter(itertools.chain(*table)) for name, table in self.tables.items()}
        assert not plan.prefill or plan.steps <= 1
        assert (
            sum(self.config.tiles_for(each.to_prefill) for each in plan.prefill) * self.config.tile_width
            <= self.config.max_prefill
        )
        return StepResults([*map(self.prefill, plan.prefill)], [self.decode(work, plan.steps) for work in plan.decode])

    def prefill(self, work):
        end = work.cached + work.to_prefill
        self.append(work, end, dict.fromkeys(self.specs, end))
        scored = range(max(work.cached, work.request.reusable), end)
        return Prefilled([-float(position) for position in scored], True, False)

    def decode(self, work, steps):
        """Each step accepts some of its drafts, and writes as far as all of them and the lookahead would."""
        tokens, config, limit = self.rows[work.row], self.config, work.request.max_length
        if work.row in self.ended:
            return Produced([], [], [], "length", [])
        work = work._replace(cached=len(tokens) - 1)  # which the host does not know while a plan is in flight
        rest, count = continuation(tokens, limit), 0
        for _ in range(steps):
            if count < len(rest):
                verified, count = (
                    work.cached + count + config.num_drafts + 1,
                    count + self.rng.randint(1, config.num_drafts + 1),
                )
        tokens += (new := rest[:count])
        reach = {name: min(verified + config.lookahead.get(name, 0), limit - 1) for name in self.specs}
        self.append(work, work.cached + len(new), reach)
        ended = None if len(new) < len(rest) else "stop" if new[-1] == 0 else "length"
        self.ended |= {work.row} if ended else set()
        return Produced(new, [0.0] * len(new), [], ended, [])

    def append(self, work, end, reach):
        expected = digests(self.rows[work.row])
        for name, spec in self.specs.items():
            table, blocks, span = self.tables[name][work.row], self.blocks[name], spec.block_tokens
            if span is None:
                assert table[0] >= 0 and self.holders[name][table[0]] == 1
                assert not work.cached or blocks[table[0]] == {"state": expected[work.cached]}
                blocks[table[0]] = {"state": expected[end]}
                continue
            for position in range(spec.first_live(work.cached) * span, reach[name]):
                block, offset = table[position // span], position % span
                entry = expected[position + 1 + spec.next_tokens] if position < end else "rejected"
                assert block >= 0
                if position < work.cached:
                    assert blocks[block][offset] == entry
                else:
                    assert self.holders[name][block] == 1
                    blocks[block][offset] = entry
