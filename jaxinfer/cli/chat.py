"""`jaxinfer chat`: a conversation in the terminal. Each turn resumes from the prefix cache."""

import contextlib
import sys

import typer

from jaxinfer.api.prompts import require_tokenizer
from jaxinfer.cli import options as opt
from jaxinfer.cli.console import note, print_answer, standard_input
from jaxinfer.core.limits import MAX_CHARACTERS, check_limit

HELP = "Type a message. /clear starts over, Ctrl-C withdraws a turn, and /exit or Ctrl-D leaves."


def chat(
    context: typer.Context,
    model: opt.Checkpoint = opt.DEFAULT_MODEL,
    revision: opt.Revision = None,
    system: opt.System = None,
    thinking: opt.Thinking = None,
    max_tokens: opt.MaxTokens = 2048,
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
    """Talk with a chat model. With no sampling option, the checkpoint's generation config applies."""
    typed = standard_input().isatty() and sys.stdout.isatty()
    llm = opt.open_llm(context.params, 1)
    params = opt.sampling_params(llm, context.params)
    if not require_tokenizer(llm.tokenizer, "chat").has_chat_template:
        raise ValueError(f"{model} has no chat template. Use `jaxinfer generate`.")
    note(HELP)
    arguments, first = opt.template_arguments(context.params), True
    messages = opening = opt.opening_messages(context.params)
    while (text := _read_turn(typed)) != "/exit":
        if text == "/clear":
            messages = opening
        elif text:
            asked = [*messages, {"role": "user", "content": text}]
            try:
                pieces = llm.stream(asked, params, chat_template_kwargs=arguments)
                answer = print_answer(pieces, max_tokens, verbose=verbose, first=first)
                messages, first = [*asked, {"role": "assistant", "content": answer}], False
            except KeyboardInterrupt:
                pieces = iter(())  # lets go of the stream, which aborts it
                note("\nThat turn is withdrawn.")
            except ValueError as error:
                if not sys.stdin.isatty():
                    raise
                note(f"Error: {str(error).replace('Prompt 0', 'The conversation')} /clear starts over.")


def _read_turn(typed: bool) -> str:
    if not typed:
        line = sys.stdin.readline(MAX_CHARACTERS + 1)
        check_limit("A line of standard input", len(line), MAX_CHARACTERS, "characters", "Shorten it.")
        return line.removeprefix("\ufeff").strip() if line else "/exit"
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing and history)
    try:
        return input("> ").strip()
    except EOFError:
        return "/exit"
