"""How the projection's kernel shares a weight out over the card."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl

from kernels_pallas import hopper
from kernels_pallas.numerics import largest_divisor
from kernels_pallas.quantized.weight import BITS, Weight, is_quantized

STRIP = 64  # wgmma's fixed height
MAX_HEIGHT = 2 * STRIP
MAX_SPLITS = 8  # the largest cluster
MAX_VECTOR = 2**15
ODD_DEPTHS = (160, 480)  # the most in a step of `plan_odd_steps`, for several tokens and for one
LARGE = 2**23  # entries of a weight
IN_FLIGHT_BYTES = 12 * 2**20  # over the card
BLOCK_BYTES = (48 * 2**10, 104 * 2**10)  # the least and the most in flight for a block
EVEN_BLOCK_BYTES = 80 * 2**10
PAIRED_BLOCK_BYTES = (160 * 2**10, 144 * 2**10)  # beside the sums of one of wgmma's strips, and of two
STAGE_BYTES = 36 * 2**10


class Launch(NamedTuple):
    height: int  # outputs in a thread block
    splits: int  # blocks in a cluster, which share out the inputs
    depth: int  # inputs in a step of a block's loop
    stages: int  # steps in flight
    staggered: bool = False  # see `stagger`

    @property
    def padded(self) -> int:
        """The rows that wgmma takes."""
        return pl.cdiv(self.height, STRIP) * STRIP


def is_vector(rows: int, inputs: int) -> bool:
    """Whether the tokens are a single one, which a thread block can hold whole."""
    return rows == 1 and inputs <= MAX_VECTOR


def plan_launches(
    groups: int, weights: Sequence[Weight], halves: int, rows: int, norm: bool, clusters: bool
) -> list[Launch]:
    """For `[experts, outputs, inputs]` matrices side by side in one kernel, whose clusters all have one size."""
    outputs, inputs = sum(weight.shape[1] for weight in weights) // halves, weights[0].shape[2]
    quantized, width = list(filter(is_quantized, weights)), pl.cdiv(rows, 8) * 8
    if not quantized:
        return [plan_launch(groups, outputs, inputs, halves, width, clusters)]
    bits = max(BITS[weight.kind] for weight in quantized)
    if inputs % 128:
        return [plan_odd_steps(groups, outputs, inputs, halves, rows, clusters)]
    if is_vector(rows, inputs):
        launch = plan_vector(groups, quantized, halves, bits, clusters)
    else:
        launch = plan_quantized(groups, outputs, inputs, halves, width, bits, norm, clusters)
    depth = math.gcd(inputs // launch.splits, 256 if width == 8 else 128)
    narrow = Launch(32, launch.splits, depth, min(512, inputs // launch.splits) // depth)
    return [launch if is_quantized(weight) else narrow for weight in weights]


def plan_vector(groups: int, weights: Sequence[Weight], halves: int, bits: int, clusters: bool) -> Launch:
    """One block on each multiprocessor, if the sizes allow that. Otherwise several, so that they even out."""
    sizes, inputs, most = (
        [weight.shape[1] // halves for weight in weights],
        weights[0].shape[2],
        hopper.multiprocessors(),
    )
    for height, splits in itertools.product((STRIP, 2 * STRIP, 3 * STRIP), (1, 2) if clusters else (1,)):
        depth = 512 if height == STRIP else 1024 // bits
        divides = inputs % (depth * splits) == 0 and inputs >= 4 * depth * splits
        fits = (
            divides
            and all(size % height == 0 for size in sizes)
            and all(each.scheme.suits_steps_of(depth) for each in weights)
        )
        has_registers = height == STRIP or all(len(each.scales + each.minima) == 1 for each in weights)
        if groups == halves == 1 and fits and has_registers and 0.9 * most <= sum(sizes) // height * splits <= most:
            return Launch(height, splits, depth, stages=4)
    depth, wanted = math.gcd(inputs, 256), (2.4 if bits == 4 else 1.4) * most  # 4 bits take more work for a byte
    splits = _splits_for(wanted, groups * sum(sizes) // STRIP, inputs // depth, MAX_SPLITS if clusters else 1)
    return Launch(STRIP, splits, depth, min(4 - halves, inputs // splits // depth))


def plan_quantized(
    groups: int, outputs: int, inputs: int, halves: int, width: int, bits: int, norm: bool, clusters: bool
) -> Launch:
    """A multiprocessor needs several blocks, so that some widen while others wait."""
    depth, max_splits = math.gcd(inputs, 256), min(MAX_SPLITS, 256 // (halves * width)) if clusters else 1
    splits = _splits_for(2.4 * hopper.multiprocessors(), groups * outputs // STRIP, inputs // depth, max_splits)
    stage_bytes = depth * (halves * STRIP * bits // 8 + 2 * width * (1 + norm))
    if depth == 256 and (stage_bytes > 33 * 2**10 or halves == 2):  # or too few fit, by memory or by registers
        depth, stage_bytes = depth // 2, stage_bytes // 2
    return Launch(STRIP, splits, depth, min(inputs // splits // depth, max(2, 52 * 2**10 // stage_bytes)))


def plan_odd_steps(groups: int, outputs: int, inputs: int, halves: int, rows: int, clusters: bool) -> Launch:
    """For 4 bits, where no power of two from 128 up divides the inputs. A step is as deep as the registers allow."""
    depth = 32 * largest_divisor(inputs // 32, ODD_DEPTHS[is_vector(rows, inputs)] // halves // 32)
    max_splits = min(MAX_SPLITS, inputs // 128, 32 // (halves * pl.cdiv(rows, 8))) if clusters else 1
    splits = _splits_for(2.4 * hopper.multiprocessors(), groups * outputs // STRIP, inputs // depth, max_splits)
    stage_bytes = depth * (halves * STRIP // 2 + 2 * rows)
    return Launch(STRIP, splits, depth, min(inputs // splits // depth, max(2, 48 * 2**10 // stage_bytes)))


def _splits_for(blocks: float, strips: int, steps: int, most: int) -> int:
    """The fewest that make so many blocks, or as many as there can be."""
    fitting = [splits for splits in range(1, most + 1) if steps % splits == 0]
    return next((splits for splits in fitting if strips * splits >= blocks), fitting[-1])


def plan_launch(groups: int, outputs: int, inputs: int, halves: int, width: int, clusters: bool) -> Launch:
    tallest = MAX_HEIGHT + STRIP * (halves == 1 and width > 8)
    large = groups * halves * outputs * inputs > LARGE
    if large and groups == 1 and (inputs % 256 == 0 or _takes_192(inputs)) and _suits_one_wave(outputs, width, tallest):
        return _even_launch(outputs, inputs, halves, tallest, clusters)
    if groups == halves == 1 and width > 16 and inputs % 256 == 0 and outputs < STRIP * hopper.multiprocessors():
        return _paired_launch(outputs, inputs, width, clusters)
    strips, splits = groups * pl.cdiv(outputs, STRIP), 1
    enough_blocks = hopper.multiprocessors() * 10 // (11 if large else 22)  # a small weight would not repay the sum
    max_splits = min(MAX_SPLITS, 256 // (halves * width)) if clusters else 1  # the parts must fit in shared memory
    while 2 * splits <= max_splits and strips * splits < enough_blocks and inputs % (2 * splits * 128) == 0:
        splits *= 2
    room = min(max(IN_FLIGHT_BYTES // (strips * splits), BLOCK_BYTES[0]), BLOCK_BYTES[1])
    return Launch(STRIP, splits, *_pipeline(inputs // splits, halves * STRIP + width, room, least_depth=64))


def _suits_one_wave(outputs: int, width: int, tallest: int) -> bool:
    """Higher strips would not all fit on the card at once, and later waves even themselves out."""
    share = outputs / hopper.multiprocessors()
    if width == 8:
        return share <= 2 * tallest
    return STRIP < share <= tallest  # every block reads all the tokens, which a low strip would not repay


def _even_launch(outputs: int, inputs: int, halves: int, tallest: int, clusters: bool) -> Launch:
    """All blocks run at once, so a multiprocessor with more of the weight than the others would finish alone."""
    splits = (
        2 if clusters and outputs < 4096 and inputs % 256 == 0 else 1
    )  # or a block's strip would be mostly spare rows
    blocks_each = pl.cdiv(outputs * splits, tallest * hopper.multiprocessors())
    height = 8 * pl.cdiv(outputs * splits, 8 * blocks_each * hopper.multiprocessors())
    room = EVEN_BLOCK_BYTES // blocks_each  # with 8 tokens; more come on top, so as much of the weight is in flight
    depth, stages = _pipeline(inputs // splits, halves * height + 8, room, least_depth=math.gcd(inputs, 128))
    return Launch(height, splits, depth, stages, staggered=True)


def _paired_launch(outputs: int, inputs: int, width: int, clusters: bool) -> Launch:
    """For many tokens and few outputs. Two blocks share a strip twice as high, so each reads half of the inputs."""
    splits = 1 + clusters
    height = 8 * pl.cdiv(outputs * splits, 8 * hopper.multiprocessors())
    room = PAIRED_BLOCK_BYTES[height > STRIP]
    return Launch(height, splits, 128, min(6, inputs // splits // 128, room // (2 * 128 * (height + width))))


def stagger(step: jax.Array, steps: int, strip: jax.Array, strips: int) -> jax.Array:
    """The inputs that a strip takes in a step. Blocks that all walk the same columns together read 1 to 2% slower.

    The last two strips keep to one order, so that they store the same sums where they overlap.
    """
    return lax.rem(step + lax.div(lax.min(strip, max(0, strips - 2)) * steps, strips), steps)


def _takes_192(inputs: int) -> bool:
    """As the depth of a step, where the alternative is 64."""
    return inputs % 192 == 0 and inputs % 128 != 0


def _pipeline(inputs: int, rows: int, room: int, least_depth: int) -> tuple[int, int]:
    """The depth and the stages for a block that reads so many rows, of the weight and the tokens together."""
    sizes = (192,) if _takes_192(inputs) else (128, 256)
    fitting = [size for size in sizes if inputs % size == 0 and 2 * size * rows <= STAGE_BYTES]
    depth = max(fitting, default=least_depth)
    return depth, min(inputs // depth, max(2, room // (2 * depth * rows)))
