"""The peers of the op benchmarks, timed by replaying a CUDA graph. `op_peers` runs this file as a script.

Each peer's function makes random bfloat16 data, and returns the library's version and the call to time.
"""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

DEVICE = "cuda"

Prepared = tuple[str, Callable[[], Any]]


def flashinfer(lengths: list[int], page_size: int, heads: int, kv_heads: int, head_dim: int) -> Prepared:
    """Its plan is made once, on the host, and is not timed."""
    import flashinfer

    tokens = torch.tensor(lengths)
    starts = torch.cat([tokens.new_zeros(1), ((tokens + page_size - 1) // page_size).cumsum(0)])
    num_pages = int(starts[-1])
    queries, pages = _normal(len(lengths), heads, head_dim), _normal(num_pages, 2, kv_heads, page_size, head_dim)
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=DEVICE)
    decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True, backend="fa2")
    table = [x.to(DEVICE, torch.int32) for x in (starts, torch.randperm(num_pages), (tokens - 1) % page_size + 1)]
    decode.plan(*table, heads, kv_heads, head_dim, page_size, q_data_type=queries.dtype, kv_data_type=pages.dtype)
    return flashinfer.__version__, lambda: decode.run(queries, pages)


def cudnn(batch: int, context: int, heads: int, kv_heads: int, head_dim: int) -> Prepared:
    """Causal attention with no pages."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    inputs = [_normal(batch, count, context, head_dim) for count in (heads, kv_heads, kv_heads)]

    def call() -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)

    return str(torch.backends.cudnn.version()), call


def fla(work: str, batch: int, tokens: int, heads: int, key_heads: int, head_dim: int) -> Prepared:
    """One pass that stores the last state, also beside our two passes. Keys come normalised, as ours do."""
    import fla
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    rule = chunk_gated_delta_rule if work == "prefill" else fused_recurrent_gated_delta_rule
    queries, keys = torch.nn.functional.normalize(_normal(2, batch, tokens, key_heads, head_dim), dim=-1)
    values, states = _normal(batch, tokens, heads, head_dim), _normal(batch, heads, head_dim, head_dim).float()
    forget, beta = torch.rand(2, batch, tokens, heads, device=DEVICE)
    gates = {"g": -0.05 * forget, "beta": beta.bfloat16()}
    return fla.__version__, lambda: rule(queries, keys, values, **gates, initial_state=states, output_final_state=True)


def serve(peers: list[tuple[str, dict[str, Any]]]) -> None:
    """Compiles every peer and writes a line. Then answers each index on standard input with a line of JSON."""
    with os.fdopen(os.dup(1), "w", buffering=1) as answers:
        os.dup2(2, 1)  # whatever the libraries print goes to the log
        timers = [_or_failure(_prepare, name, settings) for name, settings in peers]
        print("{}", file=answers)
        for line in sys.stdin:
            timer = timers[int(line)]
            print(json.dumps(_or_failure(timer) if callable(timer) else timer), file=answers)


def _prepare(name: str, settings: dict[str, Any]) -> Callable[[], dict[str, Any]]:
    from triton.testing import do_bench_cudagraph

    version, call = globals()[name](**settings)
    output = call()
    if not (output[0] if isinstance(output, tuple) else output).isfinite().all():
        raise ValueError("its output is not finite")
    return lambda: {"version": version, "time_us": do_bench_cudagraph(call, return_mode="median") * 1e3}


def _or_failure(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return {"failure": f"{type(error).__name__}: {str(error).strip()[-500:]}"}


def _normal(*shape: int) -> Any:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
