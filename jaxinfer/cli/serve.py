"""`jaxinfer serve`: an HTTP server with OpenAI's interface."""

import atexit
import contextlib
import signal
import time
from collections.abc import Iterator
from typing import Annotated, Any

import jax
import typer

from jaxinfer.cache.options import PAGE_SIZE
from jaxinfer.cli import options as opt
from jaxinfer.cli.console import note
from jaxinfer.engine import hosts
from jaxinfer.engine.sizing import SERVER_FRACTION

HEARTBEAT_SECONDS = 30  # after which JAX ends the processes that wait for one that has died
_OF_THE_ENGINE = "tokenizer seed max_num_seqs max_num_batched_tokens page_size num_pages cache_memory_fraction "
_OF_THE_ENGINE += "dcp_interleave enable_prefix_caching snapshot_interval num_snapshots max_dispatch_tokens_per_rank"


def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hub id, a folder, a GGUF file, or repo:Q4_K_M.")] = opt.DEFAULT_MODEL,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="JAXINFER_API_KEY", help="What clients must give.")] = None,
    served_model_name: Annotated[str | None, typer.Option(help="Its name in requests. Default: MODEL.")] = None,
    adapter: Annotated[list[str] | None, typer.Option(help="NAME=FOLDER or NAME=HUB_ID. May be repeated.")] = None,
    max_queue: Annotated[int, typer.Option(min=1, help="Unfinished choices, past which requests get 429.")] = 4096,
    warm_up: Annotated[bool, typer.Option(help="Compile before the first request.")] = True,
    tokenizer: Annotated[str | None, typer.Option(help="Default: the checkpoint's.")] = None,
    revision: opt.Revision = None,
    dtype: opt.DType = "auto",
    quantization: opt.Quantization = None,
    kv_cache_dtype: opt.CacheDType = "auto",
    kernels: opt.Kernels = "auto",
    seed: opt.Seed = None,
    num_speculative_tokens: opt.Drafts = 0,
    drafter: opt.DrafterName = "auto",
    max_model_len: opt.MaxModelLen = None,
    max_num_seqs: opt.MaxNumSeqs = None,
    max_num_batched_tokens: Annotated[
        int | None, typer.Option(help="The most prompt tokens in one pass. Default: 256 on a CPU, and 4096 elsewhere.")
    ] = None,
    page_size: Annotated[int, typer.Option(help="Tokens in a page of the cache.")] = PAGE_SIZE,
    num_pages: Annotated[int | None, typer.Option(help="Pages in the cache. Default: what fits.")] = None,
    cache_memory_fraction: Annotated[
        float | None,
        typer.Option(help=f"Of what the weights leave free. Default: {SERVER_FRACTION} on an accelerator."),
    ] = None,
    dcp_interleave: Annotated[int, typer.Option(help="With --dcp: consecutive tokens that go to one rank.")] = 1,
    enable_prefix_caching: Annotated[bool, typer.Option(help="Reuse the cache of prompts that begin alike.")] = True,
    snapshot_interval: Annotated[
        int, typer.Option(help="Prompt tokens between two saved states of recurrent layers.")
    ] = 1024,
    num_snapshots: Annotated[
        int | None, typer.Option(help="How many of those states are kept. Default: what fits.")
    ] = None,
    max_dispatch_tokens_per_rank: Annotated[
        int | None,
        typer.Option(help="The most tokens that a rank sends to the experts in a step. Default: from the step's size."),
    ] = None,
    ep: opt.Ep = 1,
    tp: opt.Tp = 1,
    dcp: opt.Dcp = 1,
    virtual_devices: opt.Virtual = False,
    coordinator: Annotated[str | None, typer.Option(help="For several hosts: HOST:PORT on the first.")] = None,
    num_processes: Annotated[int | None, typer.Option(min=1, help="With --coordinator.")] = None,
    process_id: Annotated[int | None, typer.Option(min=0, help="With --coordinator. Process 0 serves.")] = None,
    verbose: opt.Verbose = False,
) -> None:
    """Serve a model over HTTP, for OpenAI's clients. SIGTERM and Ctrl-C give running requests 30 seconds to finish."""
    try:
        from jaxinfer.serve import server
    except ImportError as error:
        raise ValueError(str(error)) from None
    adapters = _adapters(adapter or [])
    server.check_settings(host, port, api_key)
    if not process_id:
        server.listen(host, port).close()  # before the slow part
    of_the_engine = {name: context.params[name] for name in _OF_THE_ENGINE.split()}
    with (
        _among_the_hosts(coordinator, num_processes, process_id, ep * tp * dcp),
        opt.load_llm(context.params, owns_the_device=True, **of_the_engine) as llm,
    ):
        if process_id:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the first ends it, once its requests have finished
            note("Following process 0")
            return llm.follow()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if warm_up:
            note("Compiling (a first run takes longest)")
        place: Any = {"host": host, "port": port, "api_key": api_key, "served_model_name": served_model_name or model}
        with server.Server(llm, **place, adapters=adapters, max_queue=max_queue, warm_up=warm_up) as running:
            try:
                server.dedicate_the_process()
                note(f"Serving at {running.url}/v1")
                while True:
                    time.sleep(0.5)
                    if coordinator:  # an engine on one host gets over a failure by itself
                        llm._engine.core.check_usable()
            except KeyboardInterrupt:
                note(f"Stopping. Running requests have {server.SHUTDOWN_SECONDS} seconds to finish.")


@contextlib.contextmanager
def _among_the_hosts(coordinator: str | None, count: int | None, index: int | None, mesh_size: int) -> Iterator[None]:
    if (coordinator, count, index) == (None, None, None):
        yield
        return
    if coordinator is None or count is None or index is None or index >= count:
        raise ValueError("--coordinator, --num-processes and --process-id go together, and the ids start at 0.")
    if mesh_size % count:
        raise ValueError(f"ep * tp * dcp is {mesh_size}, which {count} processes cannot share. Raise it.")
    own_address = coordinator if coordinator.startswith(("127.", "localhost:", "[::1]")) else None  # or else any
    note(f"Waiting for {count} processes to join at {coordinator}")
    jax.distributed.initialize(
        coordinator, count, index, coordinator_bind_address=own_address, heartbeat_timeout_seconds=HEARTBEAT_SECONDS
    )
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # which JAX has taken for itself
    try:
        yield
    except BaseException:
        atexit.register(hosts.exit_at_once)
        raise


def _adapters(given: list[str]) -> dict[str, str]:
    adapters = {name: path for name, _, path in (each.partition("=") for each in given)}
    if len(adapters) < len(given) or not all(adapters.values()):
        raise ValueError("Each --adapter must be NAME=FOLDER or NAME=HUB_ID, with a name of its own.")
    return adapters
