"""`generate`, and the same a step at a time: the checks and choices made on the host before the pure core runs."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from jaxinfer.api.sampling import pack_sampling
from jaxinfer.cache.groups import Cache
from jaxinfer.cache.options import PAGE_SIZE
from jaxinfer.cache.planner import BlockPlan, checked_plan, grant
from jaxinfer.checkpoint.mtp_heads import names_a_folder, with_drafter
from jaxinfer.core import display
from jaxinfer.core.devices import check_fits
from jaxinfer.core.errors import RequestError
from jaxinfer.core.interrupts import interruptible
from jaxinfer.core.kernel_report import KernelRequest
from jaxinfer.core.limits import MAX_ROWS, MAX_TOKENS, check_limit
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import check_count, is_traced, padded_tokens
from jaxinfer.core.warning import warn
from jaxinfer.decoding import program
from jaxinfer.decoding.cache_setup import (
    allocate_cache,
    cache_layout,
    check_cache_fits,
    check_cache_suits,
    step_options,
)
from jaxinfer.decoding.capacity import check_decode_capacity, chunk_budget
from jaxinfer.decoding.config import Plugins
from jaxinfer.decoding.kernel_selection import select_kernels
from jaxinfer.decoding.outputs import GenerateOutput
from jaxinfer.models.buckets import first_columns, pad_to_bucket
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Model, no_load
from jaxinfer.models.hooks import Hooks, checked_hooks
from jaxinfer.models.spmd import beside_model, model_devices
from jaxinfer.parallel.data import split_rows
from jaxinfer.sampling.packing import NO_LIMIT, PackedSampling, check_against_vocabulary, for_batch
from jaxinfer.sampling.params import SamplingParams, one_per_prompt
from jaxinfer.sampling.processors import LogitsProcessor, checked_processors
from jaxinfer.speculation.drafter import Drafter
from jaxinfer.structured.compiler import CANNOT_END

DEFAULT_NEW_TOKENS = 32
GREEDY = SamplingParams(temperature=0)
_OUTPUT_BYTES, _TOP_BYTES = 14, 8  # in a GenerateOutput, for each new token and for each of its likeliest


@struct.dataclass
class Generation:
    """A generation between two steps, from `ji.start_generation` or `ji.generation_step`.

    It is a pytree that never changes, so to fork a generation, keep the old value and step it again.

    Attributes:
        cache: The `Cache` of its sequences.
    """

    cache: Cache
    _progress: program.Progress
    _prompt_width: int = struct.field(pytree_node=False)

    @property
    def running(self) -> Bool[Array, " rows"]:
        """`[rows]`, true for the rows that have not ended."""
        return self._progress.rows.running

    @property
    def drafts(self) -> Int[Array, "rows K"]:
        """`[rows, num_speculative_tokens]`, the guesses that the next step will verify. A -1 ends a row's guesses."""
        return self._progress.rows.drafts

    @property
    def output(self) -> GenerateOutput:
        """The `GenerateOutput` so far."""
        return program.output_of(self._progress, self._prompt_width)

    @property
    def plan(self) -> BlockPlan:
        """The `BlockPlan` of the next step. It covers the drafts, and the positions that a drafter writes ahead."""
        return program.next_plan(self.cache, self._progress)

    def __repr__(self) -> str:
        return f"Generation(running={display.brief(self.running)}, {self.cache!r})"

    def _repr_html_(self) -> str:
        facts = {"running": display.brief(self.running), "tokens cached": display.brief(self.cache.lengths)}
        speculation, table = self._progress.rows.speculation, None
        if speculation is not None and display.readable(speculation.drafts, ndim=2):
            drafts = enumerate(np.asarray(speculation.drafts).tolist())
            table = display.Table(["row", "drafts to verify"], drafts, len(speculation.drafts))
        return display.card("Generation", facts, table)


@interruptible
def generate(
    model: Model,
    tokens: Any,
    lengths: Any,
    key: jax.Array,
    *,
    max_new_tokens: int | None = None,
    sampling: SamplingParams | Sequence[SamplingParams] | PackedSampling = GREEDY,
    num_speculative_tokens: int = 0,
    drafter: str | os.PathLike[str] | Drafter = "auto",
    max_num_batched_tokens: int | None = None,
    max_dispatch_tokens_per_rank: int | None = None,
    page_size: int = PAGE_SIZE,
    dcp_interleave: int = 1,
    kv_cache_dtype: str = "auto",
    kernels: KernelRequest = "auto",
    hooks: Hooks | None = None,
    logits_processors: Sequence[LogitsProcessor] = (),
) -> GenerateOutput:
    """Continues a batch of prompts, as one pure JAX function from token ids to token ids.

    It works under your own `jit`, `scan` and `grad`, though no gradient flows through it. Pass the model to a jitted
    function as an argument, because a model that the function closes over is compiled in as constants.

    A row ends at the first of a stop token, its `max_tokens`, `max_new_tokens` and the model's maximum length. Outside
    your own `jit`, prompts are padded to a bucket of widths that share one compilation: powers of two up to 1024, and
    then multiples of 1024.

    Args:
        model: A `Model`.
        tokens: The prompts: an integer array `[batch, length]` that is padded on the right, or a list of rows of any
            lengths.
        lengths: `[batch]`, the number of real tokens in each row. A length of 0 is an inactive row. With None, every
            row is taken whole.
        key: A JAX random key. Greedy decoding does not depend on it.
        max_new_tokens: The width of the output, which is static. The default is 32, or the largest `max_tokens` in
            `sampling` if that is more. It must be given when `sampling` is traced.
        sampling: One `SamplingParams`, a list with one for each prompt, or a `PackedSampling`. The default is greedy.
            Grammars and `bad_words` need `ji.pack_sampling`, and `stop` strings need `LLM`.
        num_speculative_tokens: How many guessed tokens (drafts) each step verifies, from 0 to 8. Drafts change the
            speed and not the output.
        drafter: Where the drafts come from: "auto", "mtp", "ngram", a head's folder or a `Drafter`, as in `LLM`.
        max_num_batched_tokens: The most prompt tokens that pass through the model at once. The default is 256 on a CPU
            and 4096 elsewhere.
        max_dispatch_tokens_per_rank: For a model with experts, the most tokens that one rank sends to them in a step.
            It bounds the buffers of that exchange. By default it follows from the size of each step.
        page_size: The number of tokens in a page of the cache.
        dcp_interleave: On a mesh that splits the cached tokens over devices (`dcp`), how many consecutive tokens go to
            one device. It must divide `page_size`.
        kv_cache_dtype: "auto" caches keys and values in the model's dtype, and "fp8" in one byte each.
        kernels: Where to use the Pallas kernels in place of plain JAX. `ji.select_kernels` lists the values.
        hooks: A function that may change each layer's output, as in `ji.forward`.
        logits_processors: Instances of `LogitsProcessor`, which apply in order to all rows.

    Returns:
        A `GenerateOutput`, with `n` rows for each prompt.

    Raises:
        ValueError: A concrete argument is out of range, or the cache or the output would not fit in memory. A bad
            traced value cannot raise, and ends its row with a `Status` instead.

    Example:
        >>> prompts = [tokenizer.encode("Hello"), tokenizer.encode("Hi")]
        >>> sampling = ji.SamplingParams(temperature=0.8)
        >>> out = ji.generate(model, prompts, None, jax.random.key(0), max_new_tokens=8, sampling=sampling)
        >>> out.tokens.shape
        (2, 8)
        >>> text = tokenizer.decode(out.tokens[0, : out.lengths[0]])
    """
    model, prompts, sizes, width = _prepare(**locals(), is_one_program=True)
    if not len(prompts.tokens):
        return _no_rows(model, prompts, sizes, width)
    output = program.run_to_end(model, prompts, sizes=sizes)
    if prompts.tokens.shape[1] == width:
        return output
    count = width + sizes.max_new_tokens
    sequences, mask = (first_columns(array, count) for array in (output.sequences, output.completion_mask))
    return dataclasses.replace(output, sequences=sequences, completion_mask=mask)


@interruptible
def start_generation(
    model: Model,
    tokens: Any,
    lengths: Any,
    key: jax.Array,
    *,
    max_new_tokens: int | None = None,
    sampling: SamplingParams | Sequence[SamplingParams] | PackedSampling = GREEDY,
    num_speculative_tokens: int = 0,
    drafter: str | Drafter = "auto",
    max_num_batched_tokens: int | None = None,
    max_dispatch_tokens_per_rank: int | None = None,
    page_size: int = PAGE_SIZE,
    dcp_interleave: int = 1,
    kv_cache_dtype: str = "auto",
    kernels: KernelRequest = "auto",
    hooks: Hooks | None = None,
    logits_processors: Sequence[LogitsProcessor] = (),
) -> Generation:
    """Prefills the prompts of `ji.generate` and stops there, so that you can watch the rest a step at a time.

    Args:
        model: A `Model`.
        tokens: The prompts: an integer array `[batch, length]` that is padded on the right, or a list of rows of any
            lengths.
        lengths: `[batch]`, the number of real tokens in each row, or None to take every row whole.
        key: A JAX random key.
        max_new_tokens, sampling, logits_processors, hooks: They decide what is generated, as in `ji.generate`.
        num_speculative_tokens, drafter: They set up speculative decoding, as in `ji.generate`. Here `drafter` cannot be
            a folder, so first put that head on the model with `ji.training.load_head`.
        page_size, dcp_interleave, kv_cache_dtype: They lay out the cache, as in `ji.generate`.
        max_num_batched_tokens, max_dispatch_tokens_per_rank, kernels: They decide how a step runs, as in `ji.generate`.

    Returns:
        A `Generation`, for `ji.generation_step` to go on from.

    Example:
        >>> prompts = [tokenizer.encode("Hello")]
        >>> generation = ji.start_generation(model, prompts, None, jax.random.key(0), max_new_tokens=8)
        >>> generation.running.tolist()
        [True]
    """
    if names_a_folder(drafter):
        raise RequestError(
            f"drafter={quoted(drafter)} must be 'auto', 'mtp', 'ngram' or a Drafter here. The steps need the head "
            "of a folder too, so first put it on the model with jaxinfer.training.load_head."
        )
    model, prompts, sizes, width = _prepare(**locals())
    if not len(prompts.tokens):
        raise RequestError("tokens has no rows.")
    cache, progress = program.start(model, allocate_cache(model, sizes.layout), prompts, sizes=sizes)
    return Generation(cache, progress, width)


@interruptible
def generation_step(model: Model, generation: Generation, *, plan: BlockPlan | None = None) -> Generation:
    """Advances a `Generation` by one step of decoding.

    The step allocates the blocks of the cache that it will write, and samples a token for each running row. With
    speculative decoding it also verifies the drafts, keeps the accepted ones and drafts again.

    Args:
        model: The `Model` that the generation was started with.
        generation: What `ji.start_generation` or the last step returned. It is not changed.
        plan: A `BlockPlan` of your own in the place of `generation.plan`, which works outside `jit` only. Its `missing`
            blocks are allocated. It may allocate more than the step needs.

    Returns:
        The next `Generation`.

    Raises:
        ValueError: `plan` would leave a write without a block, or asks for more blocks than there are.

    Example:
        >>> prompts = [tokenizer.encode("Hello")]
        >>> generation = ji.start_generation(model, prompts, None, jax.random.key(0), max_new_tokens=8)
        >>> while generation.running.any():
        ...     generation = ji.generation_step(model, generation)
        >>> generation.output.tokens.shape
        (1, 8)
    """
    if not isinstance(generation, Generation):
        raise RequestError(f"Expected a Generation, as from ji.start_generation, not a {type(generation).__name__}.")
    check_cache_suits(model, generation.cache, generation._progress.plugins.drafter)
    cache = generation.cache
    if plan is not None:
        cache = grant(cache, checked_plan(cache, plan, generation.plan), cache.max_model_len)
    cache, progress = program.run(model, cache, generation._progress, max_steps=1)
    return Generation(cache, progress, generation._prompt_width)


def _prepare(
    model: Model,
    tokens: Any,
    lengths: Any,
    key: Any,
    *,
    max_new_tokens: int | None,
    sampling: Any,
    num_speculative_tokens: int,
    drafter: Any,
    max_num_batched_tokens: int | None,
    max_dispatch_tokens_per_rank: int | None,
    page_size: int,
    dcp_interleave: int,
    kv_cache_dtype: str,
    kernels: KernelRequest,
    hooks: Any,
    logits_processors: Any,
    is_one_program: bool = False,
) -> tuple[Model, program.Prompts, program.Sizes, int]:
    """Takes the arguments of `generate`. The last result is the prompts' width before they were padded to a bucket."""
    options, capacity = step_options(model, page_size, dcp_interleave, kv_cache_dtype), max_dispatch_tokens_per_rank
    model, drafter = with_drafter(model, drafter, num_speculative_tokens)
    config = model.config
    report = select_kernels(model, kernels=kernels, page_size=page_size, kv_cache_dtype=kv_cache_dtype)
    tokens, lengths = padded_tokens(tokens, lengths, vocab_size=config.vocab_size, max_length=config.max_model_len - 1)
    batch, width = tokens.shape
    new = _default_new_tokens(model, sampling, batch) if max_new_tokens is None else max_new_tokens
    new = check_count("max_new_tokens", new, maximum=MAX_TOKENS)
    if not isinstance(sampling, PackedSampling):
        each = one_per_prompt(sampling, batch)
        sampling = pack_sampling(each) if each else jax.tree.map(lambda x: x[:0], pack_sampling(GREEDY))
    sampling = for_batch(sampling, batch)
    _check_sampling(sampling, config)
    automata, sampling = jax.tree.map(lambda x: x[0], sampling._automata), dataclasses.replace(sampling, _automata=None)
    check_limit("The batch times n", batch * sampling.n, MAX_ROWS, "rows", "Use ji.LLM, which queues its requests.")
    budget = chunk_budget(config, options, max_num_batched_tokens, capacity)
    num_seqs = (split_rows(model.mesh, batch).local if is_one_program else batch) * sampling.n
    check_decode_capacity(config, options, num_seqs, capacity, num_speculative_tokens)

    tokens = pad_to_bucket(tokens, lengths)
    max_model_len = min(tokens.shape[1] + new, config.max_model_len)
    layout = cache_layout(config, options, max(1, num_seqs), max_model_len, drafter=drafter)
    if is_one_program:  # the cache of `start_generation` is the caller's, who may add more to it
        layout = dataclasses.replace(layout, growth=(tokens.shape[1], int(num_speculative_tokens) + 1))
    check_cache_fits(model, layout, "Lower the batch, n or max_new_tokens, or use ji.LLM, which queues its requests.")
    if not is_traced(model.embedding):
        size = batch * sampling.n * new * (_OUTPUT_BYTES + _TOP_BYTES * sampling.logprobs)
        check_fits("The output", size, model_devices(model), "Lower the batch, n, max_new_tokens or logprobs.")
    sizes = program.Sizes(layout, report, budget, int(num_speculative_tokens), new)
    drafter = None if drafter is None else drafter._for_weights(model, report, num_seqs, sizes.num_drafts)
    plugins = Plugins(drafter, checked_processors(logits_processors, config.vocab_size), checked_hooks(hooks), automata)
    key, plugins = beside_model(model, (_as_key(key), plugins))
    _warn_if_seeded(sampling)
    return model, program.Prompts(tokens, lengths, key, sampling, plugins), sizes, width


def _check_sampling(sampling: PackedSampling, config: ModelConfig) -> None:
    constraints, stops = sampling._constraints, sampling.stop_token_ids
    if sampling._automata and sampling._automata.classes.shape[:-2] != (1,):
        raise RequestError("Settings with structured_outputs cannot be sliced or joined. Pack those that you need.")
    check_against_vocabulary(stops, sampling.logprobs, config.vocab_size, constraints.largest_id if constraints else 0)
    if constraints is None or config.stop_token_ids or is_traced((constraints, stops)):
        return
    if ((constraints.slots > 0) & (stops < 0).all(axis=1)).any():
        raise RequestError(CANNOT_END)


def _warn_if_seeded(sampling: PackedSampling) -> None:
    if is_traced(sampling.seed):
        return
    draws = True if is_traced(sampling.temperature) else sampling.temperature > 0
    if ((sampling.seed >= 0) & draws).any():
        warn(
            "The key is not used for rows whose SamplingParams has a seed, so they draw the same noise in every call. "
            "Leave the seed out to draw from the key."
        )


def _default_new_tokens(model: Model, sampling: Any, batch: int) -> int:
    if not isinstance(sampling, PackedSampling):
        limits = [params.max_tokens or 0 for params in one_per_prompt(sampling, batch)]
    elif is_traced(sampling.max_tokens):
        raise RequestError("Give max_new_tokens when the sampling settings are traced: it sets the size of the output.")
    else:
        limits = [limit for limit in np.ravel(sampling.max_tokens).tolist() if limit < NO_LIMIT]
    return max(DEFAULT_NEW_TOKENS, min(max(limits, default=0), model.config.max_model_len))


def _as_key(key: Any) -> jax.Array:
    if isinstance(key, jax.Array | np.ndarray):
        if key.dtype == np.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(jnp.asarray(key))
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0:
            return jnp.asarray(key)
    raise RequestError(f"key must be one JAX random key, such as jax.random.key(0), not {quoted(key)}.")


def _no_rows(model: Model, prompts: program.Prompts, sizes: program.Sizes, width: int) -> GenerateOutput:
    """The shapes of one row's output, with none."""
    sampling = dataclasses.replace(pack_sampling(GREEDY), logprobs=prompts.sampling.logprobs)
    one: Any = {"tokens": np.zeros((1, width), np.int32), "lengths": np.zeros(1, np.int32), "sampling": sampling}
    shapes = program.run_to_end.eval_shape(model, prompts._replace(**one), sizes=sizes)
    output = jax.tree.map(lambda x: jnp.zeros((0, *x.shape[1:]), x.dtype), shapes)
    return dataclasses.replace(output, tokens_per_expert=no_load(model))
