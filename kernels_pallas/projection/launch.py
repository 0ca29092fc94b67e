"""How the projection's kernel shares a weight out over the card."""

from typing import NamedTuple

STRIP = 64  # outputs in a thread block: wgmma's fixed height
MAX_SPLITS = 8  # the largest cluster
IN_FLIGHT_BYTES = 12 * 2**20  # over the card
BLOCK_BYTES = (48 * 2**10, 104 * 2**10)  # the least and the most in flight for a block
STAGE_BYTES = 36 * 2**10


class Launch(NamedTuple):
    splits: int  # blocks in a cluster
    depth: int  # inputs in a step of a block's loop
    stages: int  # steps in flight


def plan_launch(strips: int, inputs: int, halves: int, width: int, clusters: bool) -> Launch:
    enough_blocks = 120 if strips * halves * STRIP * inputs > 2**23 else 60  # a small weight would not repay the sum
    max_splits = min(MAX_SPLITS, 256 // (halves * width)) if clusters else 1  # the parts must fit in shared memory
    splits = 1
    while 2 * splits <= max_splits and strips * splits < enough_blocks and inputs % (2 * splits * 128) == 0:
        splits *= 2
    share, column_bytes = inputs // splits, 2 * (halves * STRIP + width)
    depth = max((size for size in (128, 256) if share % size == 0 and size * column_bytes <= STAGE_BYTES), default=64)
    room = min(max(IN_FLIGHT_BYTES // (strips * splits), BLOCK_BYTES[0]), BLOCK_BYTES[1])
    return Launch(splits, depth, min(share // depth, max(2, room // (depth * column_bytes))))
