"""`LLM`: text in, text out."""

import dataclasses
import os
import random
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from jaxinfer.cache.groups import Cache
from jaxinfer.checkpoint.generation_config import default_params
from jaxinfer.checkpoint.loader import load_source
from jaxinfer.checkpoint.source import Source
from jaxinfer.checkpoint.tokenizer import Tokenizer, find_tokenizer, load_tokenizer
from jaxinfer.decoding.packing import check_against_vocabulary
from jaxinfer.decoding.params import SamplingParams, check_seed, one_per_prompt
from jaxinfer.decoding.setup import allocate_cache, check_decode_capacity, chunk_budget, select_kernels, step_options
from jaxinfer.devices import explicit_dtype
from jaxinfer.engine.batch import ROUND_STEPS, Batch
from jaxinfer.engine.prompts import check_prompt, encode_prompts, require_tokenizer
from jaxinfer.engine.request import Completion, Request
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.engine.sizing import engine_layout
from jaxinfer.kernels import KernelReport, KernelRequest
from jaxinfer.models.decoder import Model
from jaxinfer.models.resharding import reshard
from jaxinfer.options import PAGE_SIZE
from jaxinfer.parallel.mesh import mesh_shape

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Runs any number of prompts through a model, as many at once as its cache allows.

    `model` is a Hub id, a folder or a loaded Model. `tokenizer` defaults to the checkpoint's; a loaded Model has none.
    A loaded Model stays on its own mesh unless `mesh` is another. `seed` makes a series of calls repeatable. The sizes
    left as None are chosen to fit the device.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Model,
        *,
        tokenizer: str | os.PathLike[str] | Tokenizer | None = None,
        dtype: Any = "auto",
        mesh: Mesh | None = None,
        kernels: KernelRequest = "auto",
        seed: int | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        page_size: int = PAGE_SIZE,
        num_pages: int | None = None,
        dcp_interleave: int = 1,
        max_dispatch_tokens_per_rank: int | None = None,
    ) -> None:
        check_seed(seed)
        if mesh is None and isinstance(model, Model):
            mesh = model.mesh
        if mesh is not None and mesh_shape(mesh).size > len(mesh.local_devices):
            raise ValueError("LLM schedules on one host. On a mesh of several, use ji.load and ji.generate.")
        if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
            tokenizer = load_tokenizer(tokenizer)
        if not isinstance(model, Model):
            source = Source(model)
            model = load_source(source, dtype, mesh)
            tokenizer = tokenizer or find_tokenizer(source)
        elif dtype != "auto" and explicit_dtype(dtype) != model.dtype:
            raise ValueError(f"dtype={dtype!r}, but this Model is {model.dtype.name}. Give the dtype to ji.load.")
        elif mesh != model.mesh:
            model = reshard(model, mesh)

        options = step_options(model, page_size, dcp_interleave)
        self._tokenizer = tokenizer
        self._model = model
        self._kernels = select_kernels(model, kernels=kernels, page_size=page_size)
        self._budget = chunk_budget(model.config, options, max_num_batched_tokens, max_dispatch_tokens_per_rank)
        self._layout = engine_layout(model, options, max_model_len, max_num_seqs, num_pages)
        check_decode_capacity(model.config, options, self._layout.num_seqs, max_dispatch_tokens_per_rank)
        self._seeds = random.Random(None if seed is None else int(seed))
        self._lock = threading.Lock()
        self._idle_cache: Cache | None = None

    @property
    def model(self) -> Model:
        return self._model

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @property
    def kernels(self) -> KernelReport:
        """Which back end runs each hot op, and why."""
        return self._kernels

    @property
    def max_model_len(self) -> int:
        """The most tokens in a prompt and its completion together."""
        return self._layout.max_model_len

    def generate(self, prompts: Any, sampling_params: Params = None) -> list[Completion]:
        """Continues a string or a list of token ids, or a list of those. Returns `n` completions a prompt, in order.

        With no `sampling_params`, the checkpoint's generation config applies.
        """
        return self._complete(encode_prompts(prompts, self._tokenizer), sampling_params)

    def chat(
        self, messages: Any, sampling_params: Params = None, *, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> list[Completion]:
        """Answers one conversation, a list of {"role": ..., "content": ...}, or a list of conversations."""
        tokenizer = require_tokenizer(self._tokenizer, "chat")
        many = isinstance(messages, list | tuple) and all(isinstance(each, list | tuple) for each in messages)
        arguments = chat_template_kwargs or {}
        prompts = [tokenizer.encode_chat(each, **arguments) for each in (messages if many else [messages])]
        return self._complete(prompts, sampling_params)

    def _complete(self, prompts: list[list[int]], params: Params) -> list[Completion]:
        config = self._model.config
        each = one_per_prompt(default_params(config.generation_config) if params is None else params, len(prompts))
        each = [self._checked(one) for one in each]
        for index, prompt in enumerate(prompts):
            check_prompt(prompt, index, config.vocab_size, self.max_model_len, config.max_model_len)

        with self._lock:
            requests = []
            for index, (prompt, one) in enumerate(zip(prompts, each, strict=True)):
                one = dataclasses.replace(one, seed=self._seeds.getrandbits(63)) if one.seed is None else one
                requests += [Request(prompt, one, index, sample, self._tokenizer) for sample in range(one.n)]
            if requests:
                self._run(requests)
        return [request.completion for request in requests if request.completion]

    def _checked(self, params: SamplingParams) -> SamplingParams:
        if params.stop:
            require_tokenizer(self._tokenizer, "A stop string")
        config, stop_ids = self._model.config, list(params.stop_token_ids or ())
        check_against_vocabulary(stop_ids, params.logprobs or 0, config.vocab_size)
        eos = self._tokenizer.eos_token_id if self._tokenizer else None  # the tokenizer may come from elsewhere
        if eos is None or eos in config.stop_token_ids or params.ignore_eos:
            return params
        return dataclasses.replace(params, stop_token_ids=[*stop_ids, eos])

    def _run(self, requests: list[Request]) -> None:
        num_rows = min(1 << (len(requests) - 1).bit_length(), self._layout.num_seqs)
        scheduler = Scheduler(requests, num_rows, self._layout, ROUND_STEPS)
        batch = Batch(self._model, self._take_cache(), num_rows, requests, self._budget, self._kernels)
        while scheduler.has_work:
            batch.swap(*scheduler.next_round())
            batch.run_round(scheduler.running)
        self._idle_cache = batch.cache

    def _take_cache(self) -> Cache:
        """The steps donate the pools, so after an interrupted call there are none and new ones are made."""
        cache, self._idle_cache = self._idle_cache, None
        return cache or allocate_cache(self._model, self._layout)

    def __repr__(self) -> str:
        return f"LLM({self._model!r}, {self._model.dtype.name}, max_model_len={self.max_model_len})"
