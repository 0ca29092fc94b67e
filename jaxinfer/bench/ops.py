"""Checks and times single ops, beside their peers."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.bench import attention, delta_rule, grouped_matmul, sampling
from jaxinfer.bench.cases import Case
from jaxinfer.bench.op_peers import Peers
from jaxinfer.bench.timing import read_bandwidth, seconds, short_and_extra
from jaxinfer.core.devices import check_fits, default_device

# Each op's shapes, and what makes a case of a shape and a request for kernels.
OPS: dict[str, tuple[Sequence[Any], Callable[[Any, str], Case]]] = {
    "decode-attention": (attention.DECODE_SHAPES, attention.decode_case),
    "prefill-attention": (attention.PREFILL_SHAPES, attention.prefill_case),
    "sliding-attention": (attention.SLIDING_SHAPES, attention.sliding_case),
    "latent-attention": (attention.LATENT_SHAPES, attention.latent_case),
    "delta-rule": (delta_rule.SHAPES, delta_rule.case),
    "grouped-matmul": (grouped_matmul.SHAPES, grouped_matmul.case),
    "sampling": (sampling.SHAPES, sampling.case),
}

ROUNDS = 3  # timed

Result = dict[str, Any]


class Programs(NamedTuple):
    """A case's programs, as functions or on their way through the compiler."""

    make: Any  # a seed -> data
    expect: Any  # data -> the reference's result
    once: Any  # data -> the result of one call
    short: Any  # data -> a few numbers, after two rounds of `calls`
    long: Any  # the same after `ROUNDS` more
    error: Any  # two results -> how far apart they are


def cases_of(names: Sequence[str], kernels: str) -> list[tuple[str, Case]]:
    for name in names:
        if name not in (*OPS, "all"):
            raise ValueError(f"--op {name} is not one of {', '.join(OPS)}, all.")
    chosen = [name for name in OPS if name in names or "all" in names]
    return [(name, OPS[name][1](shape, kernels)) for name in chosen for shape in OPS[name][0]]


def measure(cases: Sequence[Case], note: Callable[[str], None] = lambda _: None) -> list[Result]:
    """Everything compiles at once, peers too, and only then is anything timed, one case at a time.

    A case that fails has a `failure` in place of a time, and does not stop the others.
    """
    device = default_device()
    check_fits("The benchmark", 4 * max(case.size for case in cases), [device], "Run it on a larger device.")
    with Peers([case.peer for case in cases if case.peer], device.platform) as peers:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            compiled = [_start_compiling(case, pool) for case in cases]
        note("Compiled")
        peers.wait_until_ready()
        note("Checking and timing")
        results = []
        for case, programs in zip(cases, compiled, strict=True):
            result: Result = case.shape | {"backend": case.backend} | _check_and_time(case, programs)
            result |= peers.time(case.peer) if case.peer else {}
            if "time_us" in result and "peer_time_us" in result:
                result["time_over_peer"] = result["time_us"] / result["peer_time_us"]
            results.append(result)
    return results


def trace(case: Case) -> Programs:
    make = jax.jit(lambda seed: case.make(jax.random.key(seed, impl="rbg"))).trace(0)
    inputs, state = make.out_info
    expect, once = (jax.jit(step, static_argnums=2).trace(inputs, state, 0) for step in (case.reference, case.step))
    short, long = (
        jax.jit(functools.partial(_repeat, case, rounds)).trace([inputs] * _calls(case), state)
        for rounds in (2, 2 + ROUNDS)
    )
    return Programs(make, expect, once, short, long, jax.jit(_error).trace(once.out_info, expect.out_info))


def _start_compiling(case: Case, pool: ThreadPoolExecutor) -> Sequence[Future[Any]]:
    """Tracing and lowering hold the interpreter's lock, so only the compiler runs in the pool."""
    try:
        return [pool.submit(program.lower().compile) for program in trace(case)]
    except Exception as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return [failed]


def _check_and_time(case: Case, compiled: Sequence[Future[Any]]) -> Result:
    try:
        programs = Programs(*(program.result() for program in compiled))
        inputs, state = programs.make(0)
        error = float(programs.error(programs.once(inputs, state), programs.expect(inputs, state)))
        if not error < case.max_error:
            return {"failure": f"differs from the reference by {error:.1e}"}
        short, long = (
            functools.partial(each, [inputs] * _calls(case), state) for each in (programs.short, programs.long)
        )
        seconds(long)
        time = short_and_extra(short, long, 3 if default_device().platform == "cpu" else 7)[1] / (ROUNDS * _calls(case))
    except Exception as failure:
        return {"failure": f"{type(failure).__name__}: {failure}"}
    return {
        "time_us": time * 1e6,
        "tb_per_s": case.size / time / 1e12,
        "floor_share": case.size / read_bandwidth() / time,
        **({"tflop_per_s": case.flops / time / 1e12} if case.flops else {}),
        "error": error,
    }


def _calls(case: Case) -> int:
    return 1 if default_device().platform == "cpu" else case.calls


def _repeat(case: Case, rounds: int, inputs: list[Any], state: Any) -> tuple[jax.Array, Any]:
    """Runs a chain of calls in a loop, as decoding runs its layers. A GPU records the chain once and replays it.

    Each call gets the same arrays as arguments of its own, since XLA can merge equal calls even across a barrier. The
    barriers keep the calls in order and inside the loop, and one number from each output keeps XLA from dropping it.
    """

    def chain(_: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        (numbers, state), common = carry, case.common
        outputs = [numbers]
        for call, own in enumerate(inputs):
            own, state, outputs[-1] = lax.optimization_barrier((own, state, outputs[-1]))
            output, state = case.step((*own[:-common], *inputs[0][-common:]) if common else own, state, call)
            outputs.append(output)
        return jnp.stack([each.ravel()[0].astype(jnp.float32) for each in lax.optimization_barrier(outputs)[1:]]), state

    return lax.fori_loop(0, rounds, chain, (jnp.zeros(len(inputs), jnp.float32), state))


def _error(got: Any, expected: Any) -> jax.Array:
    """The largest relative error of any array. Infinities have to match, and a NaN counts as infinitely wrong."""

    def relative(got: jax.Array, expected: jax.Array) -> jax.Array:
        got, expected = got.astype(jnp.float32), expected.astype(jnp.float32)
        difference = jnp.linalg.norm(jnp.where(got == expected, 0, got - expected))
        error = difference / jnp.linalg.norm(jnp.where(jnp.isfinite(expected), expected, 0))
        return jnp.where(jnp.isnan(error), jnp.inf, error)

    return jnp.stack(jax.tree.leaves(jax.tree.map(relative, got, expected))).max()
