"""`LLM`: text in, text out."""

import atexit
import contextlib
import dataclasses
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxinfer.api.opening import open_model, own_hooks
from jaxinfer.api.request_builder import (
    Adapters,
    Chat,
    Params,
    Prompt,
    RequestBuilder,
    TemplateArguments,
    give_adapters,
)
from jaxinfer.cache.groups import CacheLayout
from jaxinfer.cache.occupancy import Occupancy
from jaxinfer.cache.options import PAGE_SIZE, check_kv_cache_dtype
from jaxinfer.checkpoint.mtp_heads import names_a_folder, with_drafter
from jaxinfer.checkpoint.origins import likely_origins
from jaxinfer.core import display
from jaxinfer.core.devices import format_bytes
from jaxinfer.core.kernel_report import KernelReport, KernelRequest, kernel_table
from jaxinfer.core.limits import MAX_ROWS, bounded_list
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import check_count
from jaxinfer.decoding.cache_setup import step_options
from jaxinfer.decoding.capacity import check_decode_capacity, chunk_budget, dispatchable
from jaxinfer.decoding.config import Plugins
from jaxinfer.decoding.kernel_selection import select_kernels
from jaxinfer.engine import calls, hosts
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.core import EngineCore
from jaxinfer.engine.request import GenerateRequest, OutputMode, ScoreRequest
from jaxinfer.engine.results import Completion, Likelihood, Results, Stats
from jaxinfer.engine.sizing import SizeRequest, check_fraction, engine_layout, most_rows, weight_bytes
from jaxinfer.engine.thread import EngineThread
from jaxinfer.engine.weights import Weights
from jaxinfer.models.decoder import Model
from jaxinfer.models.hooks import Hooks
from jaxinfer.models.quantization import check_quantization
from jaxinfer.models.spmd import spans_hosts
from jaxinfer.sampling.params import SamplingParams, check_seed
from jaxinfer.sampling.processors import LogitsProcessor, checked_processors
from jaxinfer.speculation.drafter import Drafter
from jaxinfer.speculation.selection import check_num_drafts
from jaxinfer.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class LLM:
    """Runs any number of prompts through a model, as many at once as its cache allows.

    `model` is a Hub id, a folder, a GGUF file or a loaded Model. A PEFT adapter is loaded on top of its base model.
    `tokenizer` defaults to the checkpoint's.
    A quantised checkpoint stays quantised, unless `quantization` asks for "fp8", "int8", "int4" or "none".
    A loaded Model stays on its own mesh unless `mesh` is another. `seed` makes a series of calls repeatable. The sizes
    left as None are chosen so that the cache takes `cache_memory_fraction` of the free memory, or else up to 35%.
    A checkpoint's MTP head is loaded only if it is to draft.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Model,
        *,
        tokenizer: str | os.PathLike[str] | Tokenizer | None = None,
        revision: str | None = None,
        dtype: Any = "auto",
        quantization: str | None = None,
        kv_cache_dtype: str = "auto",
        mesh: Mesh | None = None,
        kernels: KernelRequest = "auto",
        seed: int | None = None,
        num_speculative_tokens: int = 0,
        drafter: str | os.PathLike[str] | Drafter = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        page_size: int = PAGE_SIZE,
        num_pages: int | None = None,
        cache_memory_fraction: float | None = None,
        dcp_interleave: int = 1,
        enable_prefix_caching: bool = True,
        snapshot_interval: int = 1024,
        num_snapshots: int | None = None,
        max_dispatch_tokens_per_rank: int | None = None,
        hooks: Hooks | None = None,
        logits_processors: Sequence[LogitsProcessor] = (),
    ) -> None:
        check_seed(seed)
        check_quantization(quantization, may_be_none=True)
        check_kv_cache_dtype(kv_cache_dtype)
        check_fraction(cache_memory_fraction)
        num_drafts = check_num_drafts(num_speculative_tokens)
        snapshot_interval = check_count("snapshot_interval", snapshot_interval)
        num_snapshots = None if num_snapshots is None else check_count("num_snapshots", num_snapshots)
        if not isinstance(enable_prefix_caching, bool):
            raise ValueError(f"enable_prefix_caching={quoted(enable_prefix_caching)} must be True or False.")
        needs_head = isinstance(drafter, str) and (drafter == "mtp" or (drafter == "auto" and num_drafts > 0))
        loaded, self._tokenizer = open_model(model, tokenizer, revision, dtype, mesh, needs_head, quantization)
        loaded, chosen = with_drafter(loaded, drafter, num_drafts)
        uses_head = chosen is not None and chosen._uses_head

        options = step_options(loaded, page_size, dcp_interleave, kv_cache_dtype)
        sizes = SizeRequest(max_model_len, max_num_seqs, num_pages, num_snapshots if enable_prefix_caching else 0)
        max_pass = dispatchable(loaded.config, options, max_dispatch_tokens_per_rank)
        limits: Any = {"fraction": cache_memory_fraction, "max_rows": most_rows(num_drafts, max_pass)}
        layout = engine_layout(loaded, options, chosen, sizes, owns_weights=not isinstance(model, Model), **limits)
        if is_shared := spans_hosts(loaded.mesh):  # whose free memory may differ
            sizes = hosts.from_the_leader(
                SizeRequest(
                    layout.max_model_len, layout.num_seqs, layout.num_pages, layout.num_snapshots, layout.window_pages
                )
            )
            layout = engine_layout(loaded, options, chosen, sizes)
        check_decode_capacity(loaded.config, options, layout.num_seqs, max_dispatch_tokens_per_rank, num_drafts)
        processors = jax.tree.map(jnp.array, checked_processors(logits_processors, loaded.config.vocab_size))
        self._config = EngineConfig(
            layout=layout,
            kernels=select_kernels(loaded, kernels=kernels, page_size=page_size, kv_cache_dtype=kv_cache_dtype),
            budget=chunk_budget(loaded.config, options, max_num_batched_tokens, max_dispatch_tokens_per_rank),
            plugins=Plugins(chosen, processors, own_hooks(hooks, loaded)),
            num_drafts=num_drafts,
            caching=enable_prefix_caching,
            snapshot_interval=snapshot_interval,
            max_snapshots=num_snapshots or layout.num_seqs + layout.num_snapshots,
            weight_bytes=weight_bytes(loaded),
            max_pass=max_pass,
        )
        if is_shared:
            backends = [choice.backend for choice in self._config.kernels.values()]
            hosts.check_all_agree(
                loaded, layout, backends, self._config.budget, num_drafts, self._config.plugins[:2], hooks is None
            )
        logger.info(
            "The cache has %s, for %d rows: %s on each device.",
            _pages_of(layout),
            layout.num_seqs,
            format_bytes(layout.device_bytes),
        )
        weights = Weights.of(loaded, uses_head=uses_head, own_head=names_a_folder(drafter))
        self._engine = EngineThread(EngineCore(weights, self._config))
        config = dataclasses.replace(loaded.config, origin=likely_origins(loaded)[0])
        self._call_ids = itertools.count()
        self._builder = RequestBuilder(config, self._tokenizer, layout.max_model_len, seed)
        self._stepper = calls.Stepper(self._engine, next(self._call_ids))
        self._interrupted: Sequence[GenerateRequest | ScoreRequest] = ()
        if is_shared:  # or the others would wait for ever
            atexit.register(self.close)

    @property
    def model(self) -> Model:
        return self._engine.core.executor.weights.model

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @property
    def kernels(self) -> KernelReport:
        """Which back end runs each hot op, and why."""
        return self._config.kernels

    @property
    def max_model_len(self) -> int:
        """The most tokens in a prompt and its completion together."""
        return self._config.layout.max_model_len

    @property
    def default_sampling_params(self) -> SamplingParams:
        """What a call with no `sampling_params` uses: the checkpoint's settings, or else temperature 1."""
        return self._builder.default_params()

    def generate(
        self, prompts: Any, sampling_params: Params = None, *, adapter: Adapters = None, progress: bool | None = None
    ) -> list[Completion]:
        """Continues a string or a list of token ids, or a list of those. Returns `n` completions a prompt, in order.

        With no `sampling_params`, the checkpoint's generation config applies.
        `adapter` is an Adapter, or its folder or Hub id; or a list with one of those, or None, for each prompt.
        """
        return self._run(self._samples(self._builder.prompts(prompts), sampling_params, adapter), progress)

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        *,
        chat_template_kwargs: TemplateArguments = None,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = "auto",
        adapter: Adapters = None,
        progress: bool | None = None,
    ) -> list[Completion]:
        """Answers one conversation, a list of {"role": ..., "content": ...}, or a list of conversations.

        `tools` are JSON schemas or Python functions. `tool_choice` is "auto", "none", "required" or one of them.
        """
        prompts = self._builder.chats(messages, Chat(chat_template_kwargs, tools, tool_choice))
        return self._run(self._samples(prompts, sampling_params, adapter), progress)

    def stream(
        self,
        prompt_or_messages: Any,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: TemplateArguments = None,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = "auto",
        adapter: Adapters = None,
    ) -> Iterator[Completion]:
        """Yields completions that hold only what is new. Leaving the loop, or `close()`, aborts the request."""
        prompts = self._builder.single(prompt_or_messages, Chat(chat_template_kwargs, tools, tool_choice))
        return calls.Stream(self._engine, self._samples(prompts, sampling_params, adapter, OutputMode.STREAM))

    def loglikelihood(
        self, contexts: Any, continuations: Any, *, adapter: Adapters = None, progress: bool | None = None
    ) -> list[Likelihood]:
        """Scores each continuation after its context, or all of them after one.

        Both are like `generate`'s prompts, and a context may also be a conversation. Two texts are scored as one text.
        """
        return self._run(self._scorings(contexts, continuations, adapter), progress)

    @property
    def partial_results(self) -> list[Any]:
        """What had finished in the last `generate`, `chat` or `loglikelihood` that was interrupted or failed."""
        return self._engine.run(lambda _: Results(each.result() for each in self._interrupted if each.ended != "abort"))

    def add_request(
        self,
        prompt_or_messages: Any,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: TemplateArguments = None,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = "auto",
        adapter: Adapters = None,
    ) -> int:
        """Queues one prompt for `step`, and returns the `request_id` that its completions will have."""
        prompts = self._builder.single(prompt_or_messages, Chat(chat_template_kwargs, tools, tool_choice))
        return self._stepper.add(self._samples(prompts, sampling_params, adapter, OutputMode.STEP))

    def step(self) -> list[Completion]:
        """Prefills a chunk and decodes a few tokens. Returns all so far of each added request that has advanced."""
        return self._stepper.step()

    def abort(self, request_id: int) -> list[Completion]:
        """Ends a request now. Returns those of its samples whose end `step` has not reported."""
        return self._stepper.abort(request_id)

    def has_unfinished_requests(self) -> bool:
        """Whether `step` has more to report."""
        return bool(self._stepper.open)

    def update_weights(self, model: Model) -> None:
        """Takes the weights of a model of the same architecture, in any dtype and on any mesh, and compiles no step.

        They are quantised as this LLM's are.
        The prefix cache is dropped. Unfinished requests keep their tokens, and go on under the new weights.
        """
        self._check_one_host("update_weights")
        weights = self._engine.core.executor.weights.updated(model)
        self._engine.run(lambda core: core.replace_weights(weights))

    def update_hooks(self, hooks: Hooks | None) -> None:
        """Takes other hooks, or none. The same function with other arrays compiles nothing.

        The prefix cache is dropped. Unfinished requests keep their tokens, and go on under the new hooks.
        """
        self._check_one_host("update_hooks")
        own = own_hooks(hooks, self.model)
        self._engine.run(lambda core: core.replace_hooks(own))

    def warm_up(self, batch_sizes: Iterable[int] | None = None) -> None:
        """Compiles now what generating would compile when it got there: for these numbers of sequences, or for all."""
        if batch_sizes is not None and not isinstance(batch_sizes, Iterable):
            raise ValueError(f"batch_sizes={quoted(batch_sizes)} must be a list of integers.")
        if batch_sizes is not None:
            sizes = bounded_list("batch_sizes", batch_sizes, MAX_ROWS, "entries")
            batch_sizes = {check_count("A batch size", size): None for size in sizes}

        calls.warm_up(self._engine, self._engine.core.runner.choice.for_warm_up(batch_sizes))

    def follow(self) -> None:
        """On several hosts, each process after the first calls this. It runs that one's steps until it closes."""
        if not isinstance(executor := self._engine.core.executor, hosts.Follower):
            raise ValueError("follow is for the processes after the first, on a mesh of several hosts.")
        try:
            executor.follow()
        finally:
            self.close()

    def stats(self) -> Stats:
        return self._engine.run(EngineCore.stats)

    @contextlib.contextmanager
    def record(self) -> Iterator[list[Stats]]:
        """`with llm.record() as history:` collects the stats after each program that runs in the block."""
        history = [self.stats()]
        try:
            self._engine.run(lambda core: core.histories.setdefault(id(history), history))
            yield history
        finally:
            self._engine.run(lambda core: core.histories.pop(id(history), history).append(core.stats()))

    def close(self) -> None:
        """Aborts all requests and frees the cache. The weights go when nothing refers to them or to this LLM."""
        self._engine.run(EngineCore.close)
        self._stepper.open.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LLM({self.model!r}, max_model_len={self.max_model_len})"

    def _repr_html_(self) -> str:
        config, drafter = self._config, self._config.plugins.drafter
        layout = config.layout
        facts = {
            "model": self.model,
            "tokenizer": self._tokenizer or "none: token ids only",
            "maximum length": f"{self.max_model_len:,}",
            "sequences at once": layout.num_seqs,
            "cache": f"{_pages_of(layout)}, {format_bytes(layout.device_bytes)} on each device",
            "prefix cache": "on" if config.caching else "off",
            "drafts": f"{config.num_drafts} from {type(drafter).__name__}" if config.num_drafts else "none",
        }
        return display.card("LLM", facts, kernel_table(self.kernels))

    def _check_one_host(self, what: str) -> None:
        if spans_hosts(self.model.mesh):
            raise ValueError(f"{what} works on one host. On a mesh of several, close this LLM and make a new one.")

    def _samples(
        self, prompts: list[Prompt], params: Params, adapter: Adapters, mode: OutputMode = OutputMode.END
    ) -> list[GenerateRequest]:
        call_id = self._stepper.call_id if mode == OutputMode.STEP else next(self._call_ids)
        requests = self._builder.samples(prompts, params, call_id, mode)
        give_adapters(requests, len(prompts), adapter, self.model)
        return requests

    def _scorings(self, contexts: Any, continuations: Any, adapter: Adapters) -> list[ScoreRequest]:
        requests = self._builder.scorings(contexts, continuations, next(self._call_ids))
        give_adapters(requests, len(requests), adapter, self.model)
        return requests

    def _run(self, requests: Sequence[GenerateRequest | ScoreRequest], progress: bool | None) -> list[Any]:
        try:
            calls.wait_for_all(self._engine, requests, progress)
            return Results(request.result() for request in requests)
        except BaseException:
            self._engine.abandon(requests)
            self._interrupted = requests
            raise


def engine_occupancy(llm: LLM) -> list[Occupancy]:
    return llm._engine.run(EngineCore.occupancy)


def _pages_of(layout: CacheLayout) -> str:
    of_windows = f" ({layout.window_pages:,} in a window's pool)" if layout.window_pages else ""
    return f"{layout.num_pages:,} pages of {layout.options.page_size} tokens{of_windows}"
