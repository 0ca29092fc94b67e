"""Answers lm-eval's three kinds of request with an `LLM`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jaxinfer.api.llm import LLM
from jaxinfer.api.prompts import require_tokenizer
from jaxinfer.core.errors import RequestError
from jaxinfer.core.progress import ProgressBar, shows_bar
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import check_count
from jaxinfer.core.warning import warn
from jaxinfer.engine.results import Completion
from jaxinfer.evaluation.chats import Chats, guarded
from jaxinfer.evaluation.generation import checkpoint_defaults, read_options
from jaxinfer.evaluation.opening import open_llm
from jaxinfer.models.decoder import Model
from jaxinfer.sampling.params import SamplingParams

Pair = tuple[list[int], list[int]]  # a context and its continuation
_SAVED_EVERY = 1024  # requests: enough to keep the batch full, and a run that is killed loses no more


@register_model("jaxinfer")
class JaxinferLM(TemplateLM):
    """A model for lm-evaluation-harness that runs on an `LLM`. It needs the `eval` extra.

    Importing `jaxinfer.evaluation` registers it with lm-eval under the name "jaxinfer". Its arguments mean what they do
    for lm-eval's `hf` model, and its methods are those that lm-eval calls.

    Args:
        pretrained: An `LLM`, whose weights, cache and compiled programs it then shares, or whatever `LLM` takes as its
            model.
        max_length: The most tokens that the model reads at once. A longer context loses its start. The default is the
            model's maximum, or less if the cache cannot hold that. An `LLM` that you made gives its `max_model_len`
            less one. `max_model_len` is another name for this argument.
        add_bos_token: Forces or forbids a beginning-of-sequence (BOS) token before each text. By default the tokenizer
            decides.
        prefix_token_id: The token that stands in for an empty context. The default is the BOS, or else the
            end-of-sequence token.
        chat_template_args: A dict of variables for the chat template.
        enable_thinking: The template's variable of that name. True needs `think_end_token`.
        think_end_token: A text or a token id that ends the reasoning. The answer is what follows it.
        **options: The options of a new `LLM`, and `ep`, `tp` and `dcp` to make a mesh for it. lm-eval's `batch_size`,
            `max_batch_size`, `device` and `trust_remote_code` are accepted and have no effect.

    Example:
        >>> import lm_eval
        >>> from jaxinfer.evaluation import JaxinferLM
        >>> lm = JaxinferLM(llm, max_length=256)
        >>> results = lm_eval.simple_evaluate(model=lm, tasks=["arc_easy"], limit=10)  # doctest: +SKIP
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | Model | LLM | None = None,
        *,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        window = options.pop("max_model_len", max_length)
        if max_length not in (None, window):
            raise ValueError("max_length and max_model_len both set the window. Give one of them.")
        if not isinstance(chat_template_args, Mapping | None):
            raise ValueError(f"chat_template_args={quoted(chat_template_args)} must be a dict.")
        if enable_thinking and think_end_token is None:
            raise ValueError("enable_thinking needs think_end_token, such as </think>, to find where an answer starts.")
        self._chosen_window = None if window is None else check_count("max_length", window)
        self.llm = open_llm(pretrained, self._chosen_window, options)
        self.max_length = self._chosen_window or self.llm.max_model_len - 1
        self._tokenizer = require_tokenizer(self.llm.tokenizer, "Evaluation")
        self._add_bos, self._prefix = add_bos_token, prefix_token_id
        self._thinks, self._think_end = enable_thinking, think_end_token
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._chats = Chats(self._tokenizer, {**(chat_template_args or {}), **thinking})

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """What stands in for an empty context."""
        for token in (self._prefix, self._tokenizer.bos_token_id, self.eot_token_id):
            if token is not None:
                return token
        raise RequestError("The tokenizer has no BOS or EOS token to start a text with. Pass prefix_token_id.")

    @property
    def tokenizer_name(self) -> str:
        return f"jaxinfer-{self._chats.fingerprint}"

    def get_model_info(self) -> dict[str, Any]:
        return {"model_dtype": self.llm.model.dtype.name, "max_length": self.max_length}

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """lm-eval passes the value of --apply_chat_template to this method alone."""
        if isinstance(chat_template, str):
            self._chats.choose(chat_template)
        return self._chats.source if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self._chats.render(chat_history, add_generation_prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is not None:
            return self._tokenizer.encode(string, add_special_tokens=add_special_tokens)
        bos = self._tokenizer.bos_token_id
        tokens = self._tokenizer.encode(string, add_special_tokens=self._add_bos is None)
        return [bos, *tokens] if self._add_bos and bos is not None and tokens[:1] != [bos] else tokens

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        def answer(texts: Sequence[list[int]], progress: bool | None) -> list[float]:
            windows = [(index, pair) for index, tokens in enumerate(texts) for pair in self._windows(tokens)]
            scores, totals = self._score([pair for _, pair in windows], progress), [0.0] * len(texts)
            for (index, _), (total, _) in zip(windows, scores, strict=True):
                totals[index] += total
            return totals

        texts = [self.tok_encode(request.args[0]) for request in requests]
        is_short = self._chosen_window is None and self.llm.max_model_len < self.llm.model.config.max_model_len
        if is_short and any(len(tokens) > self.max_length for tokens in texts):
            warn(
                f"The cache allows a window of {self.max_length:,} tokens, less than the model's own, and perplexity "
                "depends on the window. Pass max_length to choose it."
            )
        return self._answer("loglikelihood_rolling", [each.args for each in requests], texts, answer, disable_tqdm)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        def answer(jobs: Sequence[tuple[list[int], SamplingParams]], progress: bool | None) -> list[str]:
            prompts, params = map(list, zip(*jobs, strict=True))
            return list(map(self._text, self.llm.generate(prompts, params, progress=progress), params))

        defaults, jobs, excess = checkpoint_defaults(self.llm.model), [], []
        for context, options in (request.args for request in requests):
            tokens = guarded(context, self.tok_encode(context)) or [self.prefix_token_id]
            params, kept = read_options(options, defaults, len(tokens), self.max_length)
            jobs.append((tokens[-kept:], params))
            excess.append(len(tokens) - kept)
        self._warn_of_cuts(excess)
        return self._answer("generate_until", [each.args for each in requests], jobs, answer, disable_tqdm)

    def _encode_pair(self, context: str, continuation: str) -> Pair:
        before, after = super()._encode_pair(context, continuation)
        return guarded(context, before) or [self.prefix_token_id], after

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if self._thinks:
            raise RequestError(
                "enable_thinking goes only with tasks that generate: a scored answer cannot think first."
            )
        pairs, excess = [], []
        for (_, text), context, continuation in requests:
            if not 0 < len(continuation) <= self.max_length:  # none would score 0, and win any multiple choice
                raise RequestError(
                    f"The continuation {quoted(text)} adds {len(continuation)} tokens to its context. "
                    f"It must add from 1 to max_length={self.max_length}."
                )
            excess.append(max(0, len(context) + len(continuation) - 1 - self.max_length))
            pairs.append((context[excess[-1] :], continuation))
        self._warn_of_cuts(excess)
        return self._answer("loglikelihood", [key for key, _, _ in requests], pairs, self._score, disable_tqdm)

    def _answer(
        self, kind: str, keys: Sequence[Any], jobs: Sequence[Any], answer: Callable[..., list[Any]], quiet: bool
    ) -> list[Any]:
        """In parts, each of which goes into lm-eval's cache as it ends. A single part shows the LLM's own bar."""
        results: list[Any] = []
        progress, has_parts = False if quiet else None, len(jobs) > _SAVED_EVERY
        with ProgressBar(total=len(jobs), unit="request", disable=not (has_parts and shows_bar(progress))) as bar:
            for start in range(0, len(jobs), _SAVED_EVERY):
                part = slice(start, start + _SAVED_EVERY)
                results += answer(jobs[part], False if has_parts else progress)
                for key, result in zip(keys[part], results[part], strict=True):
                    self.cache_hook.add_partial(kind, key, result)
                bar.update(len(results) - start)
        return results

    def _score(self, pairs: Sequence[Pair], progress: bool | None) -> list[tuple[float, bool]]:
        if not pairs:
            return []
        contexts, continuations = map(list, zip(*pairs, strict=True))
        scores = self.llm.loglikelihood(contexts, continuations, progress=progress)
        return [(score.total, score.is_greedy) for score in scores]

    def _windows(self, tokens: list[int]) -> Iterable[Pair]:
        return map(make_disjoint_window, get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1))

    def _text(self, completion: Completion, params: SamplingParams) -> str:
        """Decoded without the context, as `hf` does, which can drop a first space that `completion.text` has."""
        if completion.finish_reason == "error":
            raise ValueError("The model's logits were not finite. Try dtype=float32.")
        tokens, end = completion.token_ids, self._think_end
        if isinstance(end, int):
            start = max((place + 1 for place, token in enumerate(tokens) if token == end), default=0)
            return postprocess_generated_text(self._tokenizer.decode(tokens[start:]).lstrip(), params.stop, None)
        return postprocess_generated_text(self._tokenizer.decode(tokens), params.stop, end)

    def _warn_of_cuts(self, excess: list[int]) -> None:
        if any(excess):
            warn(
                f"{sum(map(bool, excess))} of {len(excess)} contexts do not fit the window of {self.max_length:,} "
                f"tokens with their answers, so up to {max(excess):,} tokens were cut from their starts."
            )
