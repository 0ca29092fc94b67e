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
    """Generates text for any number of prompts, running as many at once as its cache allows.

    An `LLM` holds a model, a tokenizer and a paged cache, and batches requests continuously. Several threads may call
    it at once, and then share the batch. The cache is allocated at first use, and freed by `LLM.close` or at the end of
    a `with` block. For a pure function that runs under your own `jit`, use `ji.generate` instead.

    Args:
        model: A Hub id, a folder, a GGUF file or a loaded `Model`. The id or the folder may be that of a PEFT adapter,
            which is then loaded on top of its base model.
        tokenizer: A `Tokenizer`, or a Hub id or a folder that has one. The default is the checkpoint's, which a loaded
            `Model` brings along. With no tokenizer at all, prompts must be token ids and a completion's `text` is None.
        revision: A branch, a tag or a commit, when `model` is a Hub id.
        dtype: "float32", "bfloat16", "float16" or "auto", as in `ji.load`.
        quantization: "fp8", "int8" or "int4" quantises the weights, and "none" widens quantised ones to `dtype`. By
            default they stay as they are stored.
        kv_cache_dtype: "auto" caches keys and values in the model's dtype, and "fp8" in one byte each.
        mesh: The devices to split the model over, from `ji.make_mesh`. By default a loaded `Model` stays where it is,
            and a checkpoint goes to one device.
        kernels: Where to use the Pallas kernels in place of plain JAX. `ji.select_kernels` lists the values.
        seed: Makes a series of calls repeatable.
        num_speculative_tokens: How many guessed tokens (drafts) each step verifies, from 0 to 8. Drafts change the
            speed and not the output.
        drafter: Where the drafts come from. "mtp" is the checkpoint's multi-token prediction head, which is loaded only
            if it is to draft. "ngram" looks for repetitions in the sequence. "auto" takes the head if there is one, and
            else n-grams. It may also be a folder that `ji.training.save_head` wrote, or your own `Drafter`.
        max_model_len: The most tokens in a prompt and its completion together. The default is the model's maximum, or
            what the cache can hold if that is less.
        max_num_seqs: The most sequences that run at once. The default is 16 on a CPU and from 64 to 256 elsewhere, or
            fewer if memory is short.
        max_num_batched_tokens: The most prompt tokens that pass through the model at once. The default is 256 on a CPU
            and 4096 elsewhere.
        page_size: The number of tokens in a page of the cache.
        num_pages: The number of pages in the cache. By default it is fitted to the free memory.
        cache_memory_fraction: The share of the free memory that the cache takes. By default it takes up to 0.35.
        dcp_interleave: On a mesh that splits the cached tokens over devices (`dcp`), how many consecutive tokens go to
            one device. It must divide `page_size`.
        enable_prefix_caching: Whether prompts with a common beginning reuse its cache, within a call and across calls.
        snapshot_interval: A model with recurrent layers can reuse a prefix only where it has saved their state. It
            saves one at every multiple of this many tokens of a prompt, among other places.
        num_snapshots: How many of those states are kept. By default it is fitted to the cache's memory.
        max_dispatch_tokens_per_rank: For a model with experts, the most tokens that one rank sends to them in a step.
            It bounds the buffers of that exchange. By default it follows from the size of each step.
        hooks: A function that may change each layer's output in all requests, as in `ji.forward`. `LLM.update_hooks`
            replaces it.
        logits_processors: Instances of `LogitsProcessor`, which apply in order to all requests.

    Raises:
        CheckpointError: The checkpoint cannot be found, read or run.
        ValueError: An option is out of range, or the model and its cache do not fit in memory.

    Example:
        >>> with ji.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=256) as small:
        ...     small.max_model_len
        256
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
        """The `Model` that is being served."""
        return self._engine.core.executor.weights.model

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The `Tokenizer`, or None if there is none."""
        return self._tokenizer

    @property
    def kernels(self) -> KernelReport:
        """Which back end runs each operation and why, in the form that `ji.select_kernels` returns."""
        return self._config.kernels

    @property
    def max_model_len(self) -> int:
        """The most tokens in a prompt and its completion together."""
        return self._config.layout.max_model_len

    @property
    def default_sampling_params(self) -> SamplingParams:
        """The `SamplingParams` that a call uses when it is given none.

        They come from the checkpoint's `generation_config.json`, or else from the sampling entries of its
        `config.json`. As in transformers, they are greedy unless those set `do_sample`. A checkpoint with neither
        samples at temperature 1, as in vLLM.
        """
        return self._builder.default_params()

    def generate(
        self, prompts: Any, sampling_params: Params = None, *, adapter: Adapters = None, progress: bool | None = None
    ) -> list[Completion]:
        """Continues each prompt, and returns when all have finished.

        The prompts are used as they are. To apply the chat template, use `LLM.chat`.

        Args:
            prompts: A string or a list of token ids, or a list of any number of those.
            sampling_params: One `SamplingParams` for all, or a list with one each. The default is
                `LLM.default_sampling_params`.
            adapter: A LoRA adapter for all the prompts: an `Adapter`, or its folder or Hub id. It may also be a list
                with one of those, or None, for each prompt. A folder or an id is read again in every call.
            progress: Whether to show a progress bar. By default a call that takes over two seconds shows one in a
                terminal or a notebook. True shows it anywhere.

        Returns:
            A list with `n` instances of `Completion` for each prompt, in the order of the prompts. It is of a subclass
            of `list` that a notebook shows as a table.

        Raises:
            RequestError: A prompt is too long or malformed, or a setting cannot be served.
            EngineClosed: The `LLM` has been closed.

        Example:
            >>> params = ji.SamplingParams(temperature=0.8, max_tokens=8, n=2)
            >>> completions = llm.generate(["The sky is", "Once upon a time"], params)
            >>> [(each.prompt_index, each.sample_index) for each in completions]
            [(0, 0), (0, 1), (1, 0), (1, 1)]
            >>> texts = [each.text for each in completions]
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
        """Writes the assistant's next turn in each conversation, using the checkpoint's chat template.

        Args:
            messages: One conversation, which is a list of `{"role": ..., "content": ...}`, or a list of conversations.
            sampling_params: One `SamplingParams` for all, or a list with one each. The default is
                `LLM.default_sampling_params`.
            chat_template_kwargs: Arguments of the template, such as `{"enable_thinking": False}`.
                `Tokenizer.encode_chat` lists them.
            tools: The functions that the model may call. Each is a JSON schema, or a Python function with type hints
                and a docstring in Google's style. jaxinfer never runs them.
            tool_choice: With "auto" the model decides whether to call a tool. With "none" it sees the tools, but its
                reply is not searched for calls. "required" forces one or more calls, and a function or its name forces
                a call of that function. Forcing needs the `structured` extra.
            adapter: A LoRA adapter for all the requests, or a list with one for each, as in `LLM.generate`.
            progress: Whether to show a progress bar. By default a call that takes over two seconds shows one in a
                terminal or a notebook. True shows it anywhere.

        Returns:
            A list with `n` instances of `Completion` for each conversation, in order. Their `content`, `reasoning` and
            `tool_calls` hold the parts of the reply, and `message` is the whole turn.

        Raises:
            RequestError: The checkpoint has no chat template, or a conversation is malformed or too long.
            EngineClosed: The `LLM` has been closed.

        Example:
            >>> messages = [{"role": "user", "content": "Name a river."}]
            >>> (reply,) = llm.chat(messages, ji.SamplingParams(max_tokens=8))
            >>> messages.append(reply.message)
            >>> [each["role"] for each in messages]
            ['user', 'assistant']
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
        """Yields the completion of one prompt or conversation piece by piece, as it is generated.

        Text is held back while it ends in half a character, or in what may be the start of a stop string. Leaving the
        loop aborts the request. If you keep the iterator in a variable, call its `close()` for that.

        Args:
            prompt_or_messages: One prompt, as a string or a list of token ids, or one conversation.
            sampling_params: A `SamplingParams`. The default is `LLM.default_sampling_params`.
            chat_template_kwargs, tools, tool_choice: For a conversation, they mean what they do in `LLM.chat`.
            adapter: A LoRA adapter for this request: an `Adapter`, or its folder or Hub id.

        Returns:
            An iterator of `Completion` objects whose text, tokens and log-probabilities are only the new ones. The last
            piece of each sample has a `finish_reason`.

        Example:
            >>> text = ""
            >>> for piece in llm.stream("The sky is", ji.SamplingParams(max_tokens=8, ignore_eos=True)):
            ...     text += piece.text
            >>> piece.finish_reason
            'length'
        """
        prompts = self._builder.single(prompt_or_messages, Chat(chat_template_kwargs, tools, tool_choice))
        return calls.Stream(self._engine, self._samples(prompts, sampling_params, adapter, OutputMode.STREAM))

    def loglikelihood(
        self, contexts: Any, continuations: Any, *, adapter: Adapters = None, progress: bool | None = None
    ) -> list[Likelihood]:
        """Scores how likely the model finds each continuation after its context.

        Two texts are joined with nothing between them and encoded as one, so a token that spans both is scored. As in
        lm-evaluation-harness, white space at the end of a context is scored too. To choose the boundary yourself, pass
        token ids.

        Args:
            contexts: A string, a list of token ids or a conversation, or a list of those. A single context serves all
                the continuations, and is computed once.
            continuations: A string or a list of token ids, or a list of those.
            adapter: A LoRA adapter for all the requests, or a list with one for each, as in `LLM.generate`.
            progress: Whether to show a progress bar. By default a call that takes over two seconds shows one in a
                terminal or a notebook. True shows it anywhere.

        Returns:
            A list with a `Likelihood` for each continuation, in order.

        Example:
            >>> blue, loud = llm.loglikelihood("The sky is", [" blue", " loud"])
            >>> log_odds = blue.total - loud.total
            >>> len(blue.logprobs) == len(blue.token_ids)
            True
        """
        return self._run(self._scorings(contexts, continuations, adapter), progress)

    @property
    def partial_results(self) -> list[Any]:
        """The results that had finished when a `generate`, `chat` or `loglikelihood` was last interrupted or failed."""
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
        """Queues one request for `LLM.step` to run, and returns at once.

        Args:
            prompt_or_messages: One prompt, as a string or a list of token ids, or one conversation.
            sampling_params: A `SamplingParams`. The default is `LLM.default_sampling_params`.
            chat_template_kwargs, tools, tool_choice: For a conversation, they mean what they do in `LLM.chat`.
            adapter: A LoRA adapter for this request: an `Adapter`, or its folder or Hub id.

        Returns:
            The `request_id` that its completions will have, and that `LLM.abort` takes.

        Example:
            >>> request_id = llm.add_request("The sky is", ji.SamplingParams(max_tokens=1))
            >>> [each.request_id == request_id for each in llm.step()]
            [True]
        """
        prompts = self._builder.single(prompt_or_messages, Chat(chat_template_kwargs, tools, tool_choice))
        return self._stepper.add(self._samples(prompts, sampling_params, adapter, OutputMode.STEP))

    def step(self) -> list[Completion]:
        """Advances the requests of `LLM.add_request`: it prefills a chunk of their prompts and decodes up to 16 steps.

        Call it from one thread only.

        Returns:
            A `Completion` for each sample that has advanced, with all that it has generated so far. Its `finish_reason`
            is None until it ends.

        Example:
            >>> request_id = llm.add_request("The sky is", ji.SamplingParams(max_tokens=20, ignore_eos=True))
            >>> finished = []
            >>> while llm.has_unfinished_requests():
            ...     finished += [each for each in llm.step() if each.finish_reason]
            >>> len(finished[0].token_ids)
            20
        """
        return self._stepper.step()

    def abort(self, request_id: int) -> list[Completion]:
        """Ends a request of `LLM.add_request` now.

        Args:
            request_id: What `add_request` returned.

        Returns:
            A `Completion` for each of its samples whose end `step` has not reported. A second call returns an empty
            list.

        Example:
            >>> request_id = llm.add_request("The sky is")
            >>> [each.finish_reason for each in llm.abort(request_id)]
            ['abort']
        """
        return self._stepper.abort(request_id)

    def has_unfinished_requests(self) -> bool:
        """Tells whether `LLM.step` has more to report.

        Example:
            >>> llm.has_unfinished_requests()
            False
        """
        return bool(self._stepper.open)

    def update_weights(self, model: Model) -> None:
        """Replaces the weights, as after a training step, without compiling the engine's steps again.

        The prefix cache is dropped. Unfinished requests keep their tokens, and go on under the new weights. The `LLM`
        may share the weights' buffers with you, so after a step that donates them, pass it the result before you
        generate again. It is refused on a mesh of several hosts.

        Args:
            model: A `Model` of the same architecture, in any dtype and on any mesh of this host. It is cast, resharded
                and quantised to match the weights that it replaces.

        Example:
            >>> trained = jax.tree.map(lambda weight: 0.999 * weight, model)
            >>> llm.update_weights(trained)
        """
        self._check_one_host("update_weights")
        weights = self._engine.core.executor.weights.updated(model)
        self._engine.run(lambda core: core.replace_weights(weights))

    def update_hooks(self, hooks: Hooks | None) -> None:
        """Replaces the hooks that change each layer's output.

        The prefix cache is dropped. Unfinished requests keep their tokens, and go on under the new hooks. It is refused
        on a mesh of several hosts.

        Args:
            hooks: A function as in `ji.forward`, or None for no hooks. The same function with other arrays compiles
                nothing.

        Example:
            >>> def scale(factor, layer, hidden, positions):
            ...     return factor * hidden if layer == 0 else hidden
            >>> llm.update_hooks(jax.tree_util.Partial(scale, jnp.array(1.5)))
            >>> llm.update_hooks(None)
        """
        self._check_one_host("update_hooks")
        own = own_hooks(hooks, self.model)
        self._engine.run(lambda core: core.replace_hooks(own))

    def warm_up(self, batch_sizes: Iterable[int] | None = None) -> None:
        """Compiles the engine's programs now, so that later requests do not wait for the compiler.

        After a full warm-up, only log-probabilities, scoring, adapters, constraints and more than 16 stop tokens
        compile anything.

        Args:
            batch_sizes: The numbers of sequences to compile for. The default is all that this `LLM` can run.

        Example:
            >>> llm.warm_up([1])
        """
        if batch_sizes is not None and not isinstance(batch_sizes, Iterable):
            raise ValueError(f"batch_sizes={quoted(batch_sizes)} must be a list of integers.")
        if batch_sizes is not None:
            sizes = bounded_list("batch_sizes", batch_sizes, MAX_ROWS, "entries")
            batch_sizes = {check_count("A batch size", size): None for size in sizes}

        calls.warm_up(self._engine, self._engine.core.runner.choice.for_warm_up(batch_sizes))

    def follow(self) -> None:
        """On a mesh of several hosts, runs the steps that process 0 schedules, until that closes its `LLM`.

        Every process makes the same `LLM`. Process 0 takes the requests, and each of the others calls this.

        Raises:
            ValueError: This is process 0, or the mesh is on one host.

        Example:
            >>> if jax.process_index() == 0:
            ...     completions = llm.generate("The sky is", ji.SamplingParams(max_tokens=8))
            ... else:
            ...     llm.follow()
        """
        if not isinstance(executor := self._engine.core.executor, hosts.Follower):
            raise ValueError("follow is for the processes after the first, on a mesh of several hosts.")
        try:
            executor.follow()
        finally:
            self.close()

    def stats(self) -> Stats:
        """Returns the `Stats` of this moment: the use of the cache, the queue, and counts of tokens.

        Example:
            >>> stats = llm.stats()
            >>> stats.num_running, list(stats.pools)
            (0, ['full_attention'])
        """
        return self._engine.run(EngineCore.stats)

    @contextlib.contextmanager
    def record(self) -> Iterator[list[Stats]]:
        """Collects the engine's `Stats` throughout a `with` block, for `ji.viz.plot_pool_use` or your own analysis.

        Returns:
            A context manager that gives a list. The list gains a `Stats` at each end of the block, and at least one
            whenever the device hands results to the host.

        Example:
            >>> with llm.record() as history:
            ...     completions = llm.generate("The sky is", ji.SamplingParams(max_tokens=8, ignore_eos=True))
            >>> history[-1].num_generated_tokens - history[0].num_generated_tokens
            8
        """
        history = [self.stats()]
        try:
            self._engine.run(lambda core: core.histories.setdefault(id(history), history))
            yield history
        finally:
            self._engine.run(lambda core: core.histories.pop(id(history), history).append(core.stats()))

    def close(self) -> None:
        """Aborts all requests and frees the cache. Later requests raise `EngineClosed`.

        Leaving a `with` block does the same. The weights are freed once nothing refers to them or to this `LLM`.

        Example:
            >>> other = ji.LLM(model)
            >>> other.close()
        """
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
