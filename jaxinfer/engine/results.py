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
    text: str | None  # without the stop token or stop string; None when there is no tokenizer
    token_ids: list[int]  # a stop token is the last
    logprobs: list[float]  # one per token, before penalties, temperature and truncation
    top_logprobs: list[dict[int, float]] | None  # per token, the likeliest first, if `logprobs` was set
    finish_reason: FinishReason | None  # None while it is unfinished, in `stream` and `step`
    prompt_index: int
    sample_index: int
    prompt_token_ids: list[int]
    # If asked for: None, and then for each later token of the prompt its own log-probability and the likeliest's.
    prompt_logprobs: list[dict[int, float] | None] | None = None
    # Of a chat: the text, parted into the answer, the reasoning before it, and calls in the form that templates take.
    content: str | None = field(default=None, compare=False)
    reasoning: str | None = field(default=None, compare=False)
    tool_calls: Sequence[dict[str, Any]] = field(default=(), compare=False)
    # The rest tell how it was made, so `==` ignores them.
    stop_reason: str | int | None = field(default=None, compare=False)  # the stop string, or the stop token's id
    request_id: int = field(default=0, compare=False)  # shared by the samples of a prompt
    num_cached_tokens: int = field(default=0, compare=False)  # of the prompt, served by the prefix cache
    num_drafted: int = field(default=0, compare=False)
    num_accepted: int = field(default=0, compare=False)
    accepted_mask: list[bool] = field(default_factory=list, compare=False)  # per token: is it an accepted draft?

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the conversation."""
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
    """Of a continuation, given its context."""

    token_ids: list[int]
    logprobs: list[float]  # one per token
    total: float
    is_greedy: bool  # whether greedy decoding would produce it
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
    """The first three are as of now, and the rest are counts since the `LLM` was made."""

    pools: dict[str, PoolUse]  # by cache group
    num_running: int
    num_waiting: int
    num_prompt_tokens: int
    num_cached_tokens: int  # of those, the ones that the prefix cache served
    num_generated_tokens: int
    num_preemptions: int
    drafted_by_position: list[int]
    accepted_by_position: list[int]
    num_compilations: int  # distinct programs that it has run; a process compiles each once
    seconds: float = field(default=0.0, compare=False, repr=False)

    @property
    def hit_rate(self) -> float:
        return self.num_cached_tokens / max(1, self.num_prompt_tokens)

    @property
    def acceptance_rate(self) -> float:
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
