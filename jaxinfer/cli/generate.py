"""`jaxinfer generate`: one answer as it is written, or a file's answers as they finish."""

import sys
from typing import Annotated, Any

import typer

from jaxinfer.api.llm import LLM
from jaxinfer.api.prompts import is_conversation, require_tokenizer
from jaxinfer.cli import options as opt
from jaxinfer.cli.console import COMPILING, NO_TOKEN_LEFT, note, print_answer, print_json, standard_input
from jaxinfer.cli.prompt_files import STANDARD_INPUT, Format, Line, blaming, read_prompts
from jaxinfer.core.limits import MAX_REQUESTS, check_limit
from jaxinfer.core.progress import ProgressBar, shows_bar
from jaxinfer.core.quoting import quoted

_WRITTEN = (
    *("sample_index", "text", "finish_reason", "stop_reason"),
    *("token_ids", "logprobs", "top_logprobs", "num_cached_tokens"),
)


def generate(
    context: typer.Context,
    prompt: Annotated[str | None, typer.Argument(help="A question for a chat model, or text to continue.")] = None,
    prompts: Annotated[
        str | None,
        typer.Option(help="A file of prompts (text, JSON or CSV), or - for standard input. Prints JSON Lines."),
    ] = None,
    file_format: Annotated[Format, typer.Option("--format", help="Of --prompts.")] = Format.AUTO,
    model: opt.Checkpoint = opt.DEFAULT_MODEL,
    revision: opt.Revision = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    system: opt.System = None,
    thinking: opt.Thinking = None,
    max_tokens: opt.MaxTokens = 512,
    temperature: opt.Temperature = None,
    top_k: opt.TopK = None,
    top_p: opt.TopP = None,
    min_p: opt.MinP = None,
    repetition_penalty: opt.RepetitionPenalty = None,
    presence_penalty: opt.PresencePenalty = None,
    frequency_penalty: opt.FrequencyPenalty = None,
    stop: opt.Stop = None,
    seed: opt.Seed = None,
    min_tokens: opt.MinTokens = 0,
    json_schema: opt.JsonSchema = None,
    json_object: opt.JsonObject = False,
    regex: opt.Regex = None,
    choice: opt.Choice = None,
    bad_word: opt.BadWord = None,
    allowed_token_id: opt.AllowedToken = None,
    logit_bias: opt.LogitBias = None,
    skip_special_tokens: opt.SkipSpecialTokens = True,
    include_stop_str_in_output: opt.IncludeStop = False,
    num_speculative_tokens: opt.Drafts = 0,
    drafter: opt.DrafterName = "auto",
    max_model_len: opt.MaxModelLen = None,
    max_num_seqs: opt.MaxNumSeqs = None,
    dtype: opt.DType = "auto",
    quantization: opt.Quantization = None,
    kv_cache_dtype: opt.CacheDType = "auto",
    kernels: opt.Kernels = "auto",
    ep: opt.Ep = 1,
    tp: opt.Tp = 1,
    dcp: opt.Dcp = 1,
    virtual_devices: opt.Virtual = False,
    verbose: opt.Verbose = False,
) -> None:
    """Answer a prompt, or a file of them. With no sampling option, the checkpoint's generation config applies."""
    options = context.params
    if prompt is None and (prompts is not None or not standard_input().isatty()):
        lines = read_prompts(STANDARD_INPUT if prompts is None else prompts, file_format)
        _answer_lines(opt.open_llm(options, max_num_seqs), lines, options)
    elif prompt is None or prompts is not None:
        raise ValueError("Give either a prompt or --prompts FILE.")
    elif not prompt.strip():
        raise ValueError("The prompt is empty.")
    else:
        llm = opt.open_llm(options, 1, caching=False)  # nothing follows, and a smaller pool is cleared sooner
        params = opt.sampling_params(llm, options)
        asked, arguments = _request(llm, {"prompt": prompt}, options)
        print_answer(llm.stream(asked, params, chat_template_kwargs=arguments), max_tokens, verbose=verbose)


def _answer_lines(llm: LLM, lines: list[Line], options: opt.Values) -> None:
    by_id, total, failed = {}, 0, []
    for line in lines:
        with blaming(line.source, line.number, line.unit):
            own = opt.sampling_params(llm, options, **line.sampling)
            check_limit("The file", total := total + own.n, MAX_REQUESTS, "samples", "Split it, or lower n.")
            asked, arguments = _request(llm, line.record, options)
            by_id[llm.add_request(asked, own, chat_template_kwargs=arguments)] = line
    note(COMPILING)
    with ProgressBar(total=total, unit="seq", disable=not shows_bar() or sys.stdout.isatty()) as bar:
        while llm.has_unfinished_requests():
            for done in (each for each in llm.step() if each.finish_reason):
                line = by_id[done.request_id]
                result = {"line": line.number, "input": line.record} | {name: getattr(done, name) for name in _WRITTEN}
                print_json(result | ({"prompt_logprobs": done.prompt_logprobs} if done.prompt_logprobs else {}))
                failed += [(line.number, done)] if done.finish_reason == "error" else []
                bar.update()
    if options["verbose"]:
        note(str(llm.stats()))
    if failed:
        number, first = min(failed, key=lambda each: each[0])
        if first.stop_reason:
            raise ValueError(f"{len(failed)} failed, first on line {number}. {NO_TOKEN_LEFT}")
        raise ValueError(f"The logits were not finite for {len(failed)}, first on line {number}. Try --dtype float32.")


def _request(llm: LLM, record: dict[str, Any], options: opt.Values) -> tuple[Any, dict[str, Any]]:
    """A prompt or a conversation, and the template's arguments."""
    prompt, messages = record.get("prompt"), record.get("messages")
    if messages is None and not isinstance(prompt, str):
        if not isinstance(prompt, list) or not all(type(token) is int for token in prompt):
            raise ValueError(f'"prompt" must be a string or a list of token ids, not {quoted(prompt)}.')
        return prompt, {}
    tokenizer = require_tokenizer(llm.tokenizer, "A text prompt")
    if messages is None and (options["raw"] or not tokenizer.has_chat_template):
        if options["system"] is not None or options["thinking"] is not None:
            raise ValueError("--system and --thinking need a chat template: a chat model, and no --raw.")
        return prompt, {}
    if options["raw"] or not (messages is None or is_conversation(messages)):
        raise ValueError('"messages" must be a list of {"role": ..., "content": ...}, and does not go with --raw.')
    messages = messages or [{"role": "user", "content": prompt}]
    has_system = isinstance(messages[0], dict) and messages[0].get("role") == "system"
    opening = [] if has_system else opt.opening_messages(options)
    return [*opening, *messages], opt.template_arguments(options)
