"""What `LLM` returns."""

import dataclasses
from collections.abc import Sequence
from dataclasses import field
from typing import Any, Literal

import jax

from jaxinfer.core import display
from jaxinfer.engine.block_pool import PoolUse

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    """One sample that an `LLM` generated for one prompt.

    `==` compares what was generated and for which prompt. It ignores the attributes from `content` to `accepted_mask`,
    so two completions are equal whatever their request ids and their counts of cached and drafted tokens.

    Attributes:
        text: The generated text, without the stop token or the stop string. It is None when there is no tokenizer.
        token_ids: The generated tokens. If a stop token ended them, it is the last.
        logprobs: The log-probability of each of those tokens, before penalties, temperature and truncation.
        top_logprobs: For each token, a dict from the likeliest ids to their log-probabilities, the likeliest first. It
            is None unless the `SamplingParams` set `logprobs`.
        finish_reason: "stop", "length", "abort", or "error" for logits that are not finite or constraints that leave no
            token. It is None while the sample is unfinished, in `LLM.stream` and `LLM.step`.
        prompt_index: The place of its prompt in the call.
        sample_index: Which of the prompt's `n` samples it is.
        prompt_token_ids: The tokens of the prompt, after any chat template.
        prompt_logprobs: A list with None for the prompt's first token, and for each later one a dict with the
            log-probabilities of that token and of the likeliest. It is None unless the `SamplingParams` set
            `prompt_logprobs`.
        content: In a chat, the text without the reasoning and the tool calls. It is None for a plain prompt.
        reasoning: In a chat, the part of the text that is marked as reasoning, as by `<think>`, or None.
        tool_calls: In a chat, the calls that the model made, each
            `{"type": "function", "function": {"name": ..., "arguments": {...}}}`.
        stop_reason: The stop string, or the id of the stop token, that ended it. The model's own end-of-sequence token
            counts too. Otherwise it is "no token is allowed", when constraints left none, or None.
        request_id: A number that the samples of one prompt share.
        num_cached_tokens: How many tokens of the prompt the prefix cache served.
        num_drafted: How many drafts were verified, in speculative decoding.
        num_accepted: How many of those were accepted.
        accepted_mask: For each token, whether it was an accepted draft.
    """

    text: str | None
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]] | None
    finish_reason: FinishReason | None
    prompt_index: int
    sample_index: int
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, float] | None] | None = None
    content: str | None = field(default=None, compare=False)
    reasoning: str | None = field(default=None, compare=False)
    tool_calls: Sequence[dict[str, Any]] = field(default=(), compare=False)
    stop_reason: str | int | None = field(default=None, compare=False)
    request_id: int = field(default=0, compare=False)
    num_cached_tokens: int = field(default=0, compare=False)
    num_drafted: int = field(default=0, compare=False)
    num_accepted: int = field(default=0, compare=False)
    accepted_mask: list[bool] = field(default_factory=list, compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn as a dict, with any reasoning and tool calls, to append to the conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        content = self.text if self.content is None else self.content
        return {"role": "assistant", "content": content} | {name: each for name, each in extras.items() if each}

    def __repr__(self) -> str:
        content = display.first_values(self.token_ids) if self.text is None else display.shorten(self.text)
        return f"Completion({content}, {len(self.token_ids)} tokens, finish_reason={self.finish_reason!r})"

    def _facts(self) -> dict[str, object]:
        return {
            "prompt": self.prompt_index,
            "sample": self.sample_index,
            "text": display.first_values(self.token_ids) if self.text is None else display.Text(self.text),
            "tokens": len(self.token_ids),
            "finish": self.finish_reason or "unfinished",
            "cached": f"{self.num_cached_tokens} of {len(self.prompt_token_ids)}",
            **({"drafts accepted": f"{self.num_accepted} of {self.num_drafted}"} if self.num_drafted else {}),
        }

    def _repr_html_(self) -> str:
        return display.card("Completion", self._facts())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Likelihood:
    """How likely a continuation is after its context, as `LLM.loglikelihood` returns it.

    Attributes:
        token_ids: The tokens that were scored.
        logprobs: The log-probability of each. Logits that are not finite give NaN.
        total: Their sum.
        is_greedy: Whether greedy decoding would produce this continuation.
        prompt_index: The place of its pair in the call.
        num_cached_tokens: How many tokens the prefix cache served.
    """

    token_ids: list[int]
    logprobs: list[float]
    total: float
    is_greedy: bool
    prompt_index: int
    num_cached_tokens: int = field(compare=False)

    def __repr__(self) -> str:
        return f"Likelihood({len(self.token_ids)} tokens, total={self.total:.4g}, is_greedy={self.is_greedy})"

    def _facts(self) -> dict[str, object]:
        return {
            "index": self.prompt_index,
            "token ids": display.first_values(self.token_ids),
            "log-probabilities": display.first_values(self.logprobs),
            "total": f"{self.total:.4g}",
            "greedy": "yes" if self.is_greedy else "no",
        }

    def _repr_html_(self) -> str:
        return display.card("Likelihood", self._facts())


class Results(list[Any]):
    """A list that a notebook shows as one table."""

    def _repr_html_(self) -> str | None:
        kinds = {type(each) for each in self}
        if kinds not in ({Completion}, {Likelihood}):  # it is the user's to change
            return None
        shown = [each._facts() for each in self[: display.MAX_ROWS]]
        header = list(dict.fromkeys(name for facts in shown for name in facts))
        rows = ([facts.get(name, "") for name in header] for facts in shown)
        title = f"{len(self):,} {kinds.pop().__name__}{'s' * (len(self) > 1)}"
        return display.card(title, {}, display.Table(header, rows, len(self)))


# JAX would take a subclass of list for a leaf.
jax.tree_util.register_pytree_node(Results, lambda results: (list(results), None), lambda _, items: Results(items))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """The state of an `LLM` at one moment, as `LLM.stats` returns it.

    The first three attributes describe that moment, and the rest count from when the `LLM` was made.

    Attributes:
        pools: For each group of the cache, by name, its numbers of blocks: `.total`, `.in_use` by requests, `.cached`
            (idle in the prefix cache) and `.free`.
        num_running: The sequences that are in the batch.
        num_waiting: The sequences that wait for a place in it.
        num_prompt_tokens: The tokens of all prompts.
        num_cached_tokens: How many of those the prefix cache served.
        num_generated_tokens: The tokens that were generated.
        num_preemptions: How often a running sequence went back to wait because the cache was full.
        drafted_by_position: How many drafts were verified as the first of their step, as the second, and so on.
        accepted_by_position: How many of each of those were accepted.
        num_compilations: The distinct programs that it has asked for. A process compiles each only once.
        seconds: The time since the `LLM` was made.
    """

    pools: dict[str, PoolUse]
    num_running: int
    num_waiting: int
    num_prompt_tokens: int
    num_cached_tokens: int
    num_generated_tokens: int
    num_preemptions: int
    drafted_by_position: list[int]
    accepted_by_position: list[int]
    num_compilations: int
    seconds: float = field(default=0.0, compare=False, repr=False)

    @property
    def hit_rate(self) -> float:
        """The share of all prompt tokens that the prefix cache served."""
        return self.num_cached_tokens / max(1, self.num_prompt_tokens)

    @property
    def acceptance_rate(self) -> float:
        """The share of all drafts that were accepted."""
        return sum(self.accepted_by_position) / max(1, sum(self.drafted_by_position))

    def _repr_html_(self) -> str:
        facts = {
            "requests": f"{self.num_running} running, {self.num_waiting} waiting, {self.num_preemptions} preemptions",
            "prompt tokens": f"{self.num_prompt_tokens:,}, {self.hit_rate:.0%} of them from the prefix cache",
            "generated tokens": f"{self.num_generated_tokens:,}",
        }
        if drafted := sum(self.drafted_by_position):
            facts["drafts"] = f"{drafted:,}, {self.acceptance_rate:.0%} of them accepted"
        rows = ([name, *dataclasses.astuple(use)] for name, use in self.pools.items())
        pools = display.Table(["group", "blocks", "in use", "cached", "free"], rows, len(self.pools))
        return display.card("Stats", facts, pools)
