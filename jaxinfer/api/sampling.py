"""`pack_sampling`: the settings of a batch as a pytree, with its grammars compiled."""

import dataclasses
from collections.abc import Sequence

import jax

from jaxinfer.core.errors import RequestError
from jaxinfer.core.limits import MAX_ROWS, MAX_TOKENS, check_limit
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import check_count
from jaxinfer.sampling.automata import Automata
from jaxinfer.sampling.constraints import Constraint, Constraints, Widths
from jaxinfer.sampling.packing import PackedSampling, pack_rows, stop_columns
from jaxinfer.sampling.params import SamplingParams, one_per_prompt
from jaxinfer.structured.compiler import compile_settings
from jaxinfer.text.tokenizer import Tokenizer, check_tokenizer


def pack_sampling(
    params: SamplingParams | Sequence[SamplingParams], *, batch: int | None = None, tokenizer: Tokenizer | None = None
) -> PackedSampling:
    """Turns sampling settings into a pytree of arrays, which can pass through your own `jit` to `ji.generate`.

    Grammars are compiled here, to tables that run on the device.

    Args:
        params: One `SamplingParams`, or a list with one for each prompt. All must have the same `n`.
        batch: The number of prompts to repeat a single `SamplingParams` for. Without it there is one row, which serves
            any number of prompts.
        tokenizer: The model's `Tokenizer`, which `structured_outputs` and `bad_words` need.

    Returns:
        A `PackedSampling`.

    Raises:
        RequestError: The settings have something that only `LLM` can run: `stop` strings, `prompt_logprobs`, or a
            grammar that no table can hold.

    Example:
        >>> @jax.jit
        ... def sample(model, tokens, sampling, temperature, key):
        ...     sampling = sampling.replace(temperature=temperature)
        ...     return ji.generate(model, tokens, None, key, max_new_tokens=8, sampling=sampling).tokens
        >>> sampling = ji.pack_sampling(ji.SamplingParams(top_p=0.9))
        >>> sample(model, jnp.array([tokenizer.encode("Hello")]), sampling, 0.7, jax.random.key(0)).shape
        (1, 8)
    """
    if batch is None:
        batch = len(params) if isinstance(params, Sequence) else 1
    each = one_per_prompt(params, check_count("batch", batch, maximum=MAX_ROWS))
    if tokenizer is not None:
        check_tokenizer(tokenizer)
    if any(one.stop for one in each):
        raise RequestError("stop strings need a tokenizer: use ji.LLM, or give stop_token_ids.")
    if any(one.prompt_logprobs is not None for one in each):
        raise RequestError("prompt_logprobs is for ji.LLM. Beside ji.generate, use ji.token_logprobs.")
    if len(counts := sorted({one.n for one in each})) > 1:
        raise RequestError(f"n must be the same for every prompt, not {quoted(counts)}. ji.LLM can mix them.")

    longest = max(len(one.stop_token_ids or ()) for one in each)
    check_limit("The batch", len(each) * longest, MAX_TOKENS, "stop tokens", "Give fewer, or split it.")
    packed = pack_rows(each, stop_columns(each))
    if not any(one._is_constrained for one in each):
        return packed
    compiled = {key: _on_device(one, tokenizer) for key, one in {id(one): one for one in each}.items()}
    rows, widths = [compiled[id(one)] for one in each], Widths().fitting([*compiled.values()])
    size = len(rows) * (widths.biases + widths.mask + widths.bad_words * widths.bad_word)
    check_limit("The batch", size, MAX_TOKENS, "entries of biases, masks and bad words", "Give fewer, or split it.")
    automata = [*dict.fromkeys(row.automaton for row in rows if row.automaton)]
    return dataclasses.replace(
        packed,
        _constraints=Constraints.pack(rows, widths, automata),
        _automata=jax.tree.map(lambda x: x[None], Automata.stack(automata)) if automata else None,
    )


def _on_device(params: SamplingParams, tokenizer: Tokenizer | None) -> Constraint:
    compiled = compile_settings(params, tokenizer)
    if compiled and compiled.on_host:
        raise RequestError(
            f"ji.generate runs a grammar as a table, which cannot hold this one: {compiled.on_host.reason}. Use ji.LLM."
        )
    return compiled.constraint if compiled else Constraint()
