"""The projection of a single token for any recent GPU, in Mosaic GPU.

Many small thread blocks each load a few rows of the weight straight into registers. Nothing is staged in shared memory,
so a block soon has all its loads in flight, and the card deals the blocks out evenly by itself.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.projection.inputs import AddNorm, SharedExpert
from kernels_pallas.projection.mosaic_gpu_prefetch import in_pieces, prefetch_if_late

RUN = 8  # inputs in one of a thread's loads. The kernels see a vector as [runs, RUN]
LOADS = 8  # of weights, that a thread has in flight. With more, fewer blocks fit on a multiprocessor
ROWS, NORM_ROWS = 2, 4  # of the weight, for a thread. Every block repeats the norm, so it takes more rows there


class Launch(NamedTuple):
    height: int  # outputs in a thread block
    warps: int  # side by side along the inputs. The others share out the outputs
    spans: int  # in a step of the block's loop. A span is one run for each thread of those warps
    steps: int

    @staticmethod
    def plan(inputs: int, matrices: int, rows: int) -> "Launch":
        """For a block that reads so many matrices at once, and about so many rows of them all for each thread."""
        warps = math.gcd(inputs // (RUN * hopper.WARP), 4)
        total, rows = inputs // (RUN * hopper.WARP * warps), max(2, rows // matrices)
        sizes = (size for size in range(1, total + 1) if total % size == 0)
        spans = min(sizes, key=lambda size: abs(math.log(size * rows * matrices / LOADS)))
        return Launch(rows * 4 // warps, warps, spans, total // spans)

    @property
    def span(self) -> int:
        return self.warps * hopper.WARP

    @property
    def layout(self) -> Any:
        """Of a tile, `[height, span, RUN]`."""
        tiles = [(4 // self.warps, self.span, RUN), *[(hopper.WARP, RUN)] * (self.warps > 1)]
        warp_dims = {1: (-3,), 2: (-5, -4), 4: (-4,)}[self.warps]
        return plgpu.Layout.TILED(plgpu.Tiling(tuple(tiles)), warp_dims=warp_dims, lane_dims=(-2,), vector_dim=-1)

    def over_steps(self, add: Callable[[list[Any], Any], Any], start: Any) -> Any:
        """`add` takes a step's spans, as slices of runs, and what has been added so far."""

        def step(index: Any, carry: Any) -> Any:
            return add([pl.ds((index * self.spans + nth) * self.span, self.span) for nth in range(self.spans)], carry)

        return step(0, start) if self.steps == 1 else lax.fori_loop(0, self.steps, step, start)

    def tiles(self, matrix: Any, first_row: Any, spans: Sequence[Any]) -> list[jax.Array]:
        return [_load(matrix.at[pl.ds(first_row, self.height), span], self.layout) for span in spans]

    def vectors(self, vector: Any, spans: Sequence[Any]) -> list[jax.Array]:
        return [_load(vector.at[span], self.layout.reduce(0)) for span in spans]

    def no_sums(self) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros((self.height, self.span), jnp.float32), self.layout.reduce(2))

    def add_products(self, sums: jax.Array, tiles: Sequence[jax.Array], vectors: Sequence[jax.Array]) -> jax.Array:
        """Each thread keeps its own sum for each row."""
        for tile, vector in zip(tiles, vectors, strict=True):
            sums += (tile * plgpu.layout_cast(lax.broadcast_in_dim(vector, tile.shape, [1, 2]), self.layout)).sum(
                axis=2
            )
        return sums


def multiply(
    x: jax.Array,
    weight: jax.Array,
    dtype: Any,
    gate: str | None,
    *,
    bias: jax.Array | None = None,
    chosen: jax.Array | None = None,
    shared: jax.Array | None = None,
    norm: AddNorm | None = None,
    upcoming: jax.Array | None = None,
    interpret: bool = False,
) -> list[jax.Array]:
    """See `mosaic_gpu.multiply`. Each share of `x` is one row."""
    groups, halves = len(x if chosen is None else chosen) + (shared is not None), 1 + bool(gate)
    outputs, inputs = weight.shape[1] // halves, weight.shape[2]
    launch = Launch.plan(inputs, halves, NORM_ROWS if norm else ROWS)
    strips = outputs // launch.height

    def kernel(
        x: Any, weight: Any, shared: Any, of_norm: Any, bias: Any, chosen: Any, upcoming: Any, result: Any, *total: Any
    ) -> None:
        group, first_row = lax.axis_index("group"), lax.axis_index("strip") * launch.height
        token, own = x.at[lax.div(group, groups // len(x)), 0], pl.ds(first_row, launch.height)

        def add(matrix: Any, spans: list[Any], carry: tuple[list[jax.Array], Any]) -> tuple[list[jax.Array], Any]:
            tiles = [launch.tiles(matrix, half * outputs + first_row, spans) for half in range(halves)]
            (sums, squares), vectors = carry, launch.vectors(token, spans)
            if norm:
                vectors, squares, store = _add_and_scale(launch, norm, vectors, of_norm, total[0], spans, squares)
            sums = [launch.add_products(*pair, vectors) for pair in zip(sums, tiles, strict=True)]
            if norm:
                pl.when(first_row == 0)(store)
            return sums, squares

        def run(matrix: Any) -> None:
            no_squares = plgpu.layout_cast(jnp.zeros(launch.span, jnp.float32), launch.layout.reduce((0, 2)))
            start = [launch.no_sums()] * halves, norm and no_squares
            sums, squares = launch.over_steps(functools.partial(add, matrix), start)
            if upcoming is not None:
                prefetch_if_late(upcoming, group * strips + lax.axis_index("strip"), groups * strips, interpret)
            sums = [each.sum(axis=1) for each in sums]
            if norm:  # the division is the same for all inputs, so it could wait
                scale = lax.rsqrt(squares.sum() / inputs + norm.eps)
                sums = [each * scale for each in sums]
            value = hopper.activate(sums[0], gate) * sums[1] if gate else sums[0]
            if bias is not None:
                value += _load(bias.at[own], launch.layout.reduce((1, 2)))
            result[group, 0, own] = value.astype(dtype)

        def run_own() -> None:
            run(weight.at[0] if chosen is None else _expert(weight, chosen[group]))

        run_own() if shared is None else lax.cond(group < groups - 1, run_own, lambda: run(shared.at[0]))

    of_norm = norm and (norm.update.reshape(-1), norm.weight)
    result, *total = plgpu.kernel(
        kernel,
        out_type=[
            jax.ShapeDtypeStruct((groups, 1, outputs), dtype),
            *[jax.eval_shape(_in_runs, x.ravel())] * bool(norm),
        ],
        grid=(groups, strips),
        grid_names=("group", "strip"),
        kernel_name="gemv",
        **hopper.options(interpret, approx_math=True),
    )(*_in_runs((x, weight, shared, of_norm)), bias, chosen, in_pieces(upcoming))
    return [result, *(each.reshape(x.shape) for each in total)]


def _add_and_scale(
    launch: Launch, norm: AddNorm, stream: list[jax.Array], refs: Any, total: Any, spans: list[Any], squares: jax.Array
) -> tuple[list[jax.Array], jax.Array, Callable[[], None]]:
    """Some spans of stream + update, times the norm's weight. Also adds up its squares, and gives what stores it."""
    updates, weights = (launch.vectors(ref, spans) for ref in refs)
    rounded = [(old + norm.factor * new).astype(total.dtype) for old, new in zip(stream, updates, strict=True)]
    wide = [each.astype(jnp.float32) for each in rounded]

    def store() -> None:
        for span, values in zip(spans, rounded, strict=True):
            total[span] = values

    scaled = [each * (norm.offset + weight) for each, weight in zip(wide, weights, strict=True)]
    return scaled, sum(((each * each).sum(axis=1) for each in wide), squares), store


def mix_experts(
    x: jax.Array,
    weight: jax.Array,
    chosen: jax.Array,
    shares: jax.Array,
    shared: SharedExpert | None,
    upcoming: jax.Array | None,
    interpret: bool,
) -> jax.Array:
    """See `api.mix_experts`. A thread block reads its rows of all of a token's experts."""
    (tokens, choices, inputs), outputs = x.shape, weight.shape[1]
    launch = Launch.plan(inputs, choices, ROWS)
    strips = outputs // launch.height

    def kernel(
        x: Any, weight: Any, of_shared: Any, chosen: Any, shares: Any, gate: Any, upcoming: Any, result: Any
    ) -> None:
        token, first_row = lax.axis_index("token"), lax.axis_index("strip") * launch.height
        experts = [(_expert(weight, chosen[token, nth]), shares[token, nth]) for nth in range(chosen.shape[1])]
        if gate is not None:
            pair = hopper.load_pieces(gate[0].at[token], RUN), hopper.load_pieces(gate[1], RUN)
            experts.append((of_shared, hopper.sigmoid(hopper.dot_pieces(*pair, len(gate[1])))))
        elif of_shared is not None:
            experts.append((of_shared, 1.0))

        def add(spans: list[Any], sums: jax.Array) -> jax.Array:
            tiles = [launch.tiles(matrix, first_row, spans) for matrix, _ in experts]
            vectors = [launch.vectors(x.at[token, nth], spans) for nth in range(choices)]
            for own_tiles, own_vectors, (_, share) in zip(tiles, vectors, experts, strict=True):
                sums += share * launch.add_products(launch.no_sums(), own_tiles, own_vectors)
            return sums

        sums = launch.over_steps(add, launch.no_sums())
        if upcoming is not None:
            prefetch_if_late(upcoming, token * strips + lax.axis_index("strip"), tokens * strips, interpret)
        result[token, pl.ds(first_row, launch.height)] = sums.sum(axis=1).astype(result.dtype)

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((tokens, outputs), x.dtype),
        grid=(tokens, strips),
        grid_names=("token", "strip"),
        kernel_name="mix_experts",
        **hopper.options(interpret, approx_math=True),
    )(
        *_in_runs((x, weight, shared and shared.weight)),
        chosen,
        shares.astype(jnp.float32),
        shared and shared.gate,
        in_pieces(upcoming),
    )


def _expert(weight: Any, index: jax.Array) -> Any:
    """These loads have no bounds of their own."""
    return weight.at[jnp.clip(index, 0, len(weight) - 1)]


def _load(ref: Any, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)


def _in_runs(tree: Any) -> Any:
    return jax.tree.map(lambda array: array.reshape(*array.shape[:-1], -1, RUN), tree)
