"""A conversation's token ids under one chat template.

The **control tokens** are the special ones, and the other added tokens that the template writes. No text that a caller
gives can become one, except that an assistant's message keeps its reasoning and tool-call tokens. A tokenizer does not
say which token is which, so the template is asked, with a few made-up conversations.
"""

import collections
import contextlib
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import tokenizers

from jaxinfer.core.errors import RequestError
from jaxinfer.core.quoting import quoted
from jaxinfer.core.warning import warn
from jaxinfer.text.control_tokens import MarkedEncoder, add_marks, any_of, brackets_of, new_mark, starts_of
from jaxinfer.text.conversation import REASONING_FIELDS, Message, edit_strings, with_parsed_arguments
from jaxinfer.text.reply_formats import family_of
from jaxinfer.text.sandbox import Refused, Template

Variables = dict[str, Any]
Hide = Callable[[str, bool], str]  # marks a text, given whether an assistant wrote it

# For tokens that a template only mentions, or writes in every turn, the name is all there is to go by.
_OF_AN_ANSWER = re.compile(
    r"think|thought|reason|(tool|function).?(call|sep)|python_tag|(?<![a-z])args?(?![a-z])", re.I
)
_OF_A_RESULT = re.compile("result|response|output", re.I)
_ROLES = ("system", "user", "assistant", "tool")
_SYSTEM, _USER, _ASSISTANT, _RESULT = ({"role": role, "content": "a"} for role in _ROLES)
_TOOL = {"name": "f", "description": "a", "parameters": {"type": "object", "properties": {}, "required": []}}
_SOUGHT = "7654321"
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": f'{{"x": "{_SOUGHT}"}}'}}


class ChatTemplate:
    def __init__(self, source: str, backend: tokenizers.Tokenizer, named_tokens: Mapping[str, str]) -> None:
        self._template, self._family = Template(source), family_of(source)
        self._defaults: Variables = {"tools": None, "documents": None, **named_tokens}
        added = {token.content: token.special for token in backend.get_added_tokens_decoder().values()}
        # Runs of spaces and plain words are added to shorten text, and a template has them by chance.
        candidates = {token for token, special in added.items() if special or not re.fullmatch(r"[a-z_\s]*", token)}
        self._find_added = re.compile(any_of(candidates)).findall
        self._ends = {named_tokens.get(f"{name}_token", "") for name in ("bos", "eos", "pad", "unk")} & candidates

        turns = ([_SYSTEM, _USER], [_USER, _ASSISTANT, _USER], [_USER, _ASSISTANT, _RESULT, _USER])
        self._turn_markers = {token for each in turns for token in self._find_added(self._probe(each))} | self._ends
        answer = _ASSISTANT | dict.fromkeys(REASONING_FIELDS, "a") | {"tool_calls": [_CALL]}
        self._of_tool_call = self._find_added(self._probe([_USER, answer]))
        self._written = {token for token in candidates if token in self._template.literal_text}
        self._control = self._written | self._turn_markers | {*self._of_tool_call}
        self._control |= {token for token in candidates if added[token] or token in named_tokens.values()}
        self._encoder = MarkedEncoder(backend, self._control)

    def encode(
        self, messages: list[Message], arguments: Variables, continued: str | None, check: Callable[[str], None]
    ) -> list[int]:
        """`continued` names the field of the last message at whose end the text stops. `check` sees the text first."""
        mark, cut, has_fragments = new_mark(), new_mark(), False
        messages = self._with_calls_as_content(messages)
        if self._family == "harmony":
            messages = list(map(_with_one_text, messages))
        if continued:
            messages = [*messages[:-1], _with_cut(messages[-1], continued, cut)]
        messages = [each | {"content": None} if self._needs_no_content(each) else each for each in messages]

        def render(hide: Hide) -> str:
            marked = [_marked(message, hide) for message in spelling]
            given = {name: edit_strings(value, lambda text: hide(text, False)) for name, value in arguments.items()}
            text = self._render(marked, given)
            return _up_to(cut, text) if continued else text

        def hide_tokens(text: str, is_answer: bool) -> str:
            nonlocal has_fragments
            has_fragments = has_fragments or bool(self._brackets[is_answer].search(text) or self._middles.match(text))
            return add_marks(self._starts[is_answer], text, mark)

        def hide_fragments(text: str, is_answer: bool) -> str:
            text = add_marks(self._brackets[is_answer], hide_tokens(text, is_answer), mark)
            return text if is_answer else add_marks(self._middles, text, mark)

        try:
            spelling = with_parsed_arguments(messages)
            text = render(hide_tokens)
        except Refused as error:  # a few templates take a tool call's arguments only as text
            if spelling == messages:
                raise Refused(str(error).replace(mark, "")) from error.__cause__
            spelling = messages
            text = render(hide_tokens)
        check(text.replace(mark, ""))
        if has_fragments:  # a template may join or edit texts, and so make a token of them
            try:
                text = self._safer(text, render(hide_fragments), mark)
            except Refused:
                raise RequestError(
                    "The chat template refuses this conversation once the brackets in it are kept from forming "
                    "control tokens. Take them out of its names and ids."
                ) from None
        return self._encoder.encode(text, mark)

    def warn_of_unread(self, messages: list[Message], arguments: Variables) -> None:
        unread = {name for name in ("tools", "documents") if arguments.get(name)} - self._template.variables
        messages = self._with_calls_as_content(messages)
        calls = [each for each in messages if each.get("tool_calls") and not self._needs_no_content(each)]
        if not all(self._shows_calls["a" if each["content"] else ""] for each in calls):
            unread.add("tool_calls")
        for name in sorted(unread):
            warn(f"This chat template never reads {name} as given, so the model does not see them.")
        if not all(isinstance(each["content"], str) for each in messages) and self._drops_data:
            advice = "Give json.dumps of it."
            warn(f"This chat template leaves out a tool's result that is not text. {advice}")

    def _with_calls_as_content(self, messages: list[Message]) -> list[Message]:
        """Granite 3's template never reads `tool_calls`, so they go back into the text as the model writes them."""

        def rewritten(message: Message) -> Message:
            calls = [each.get("function", each) if isinstance(each, dict) else each for each in message["tool_calls"]]
            text = f"{message['content']}<tool_call>{json.dumps(calls, ensure_ascii=False, default=str)}"
            return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}

        if self._family != "granite" or self._shows_calls["a"]:
            return messages
        return [rewritten(each) if each.get("tool_calls") else each for each in with_parsed_arguments(messages)]

    def _needs_no_content(self, message: Message) -> bool:
        """DeepSeek-R1's template writes a tool call only where the content is None."""
        is_bare_call = bool(message.get("tool_calls")) and message["content"] == ""
        return is_bare_call and not self._shows_calls[""] and self._shows_calls[None]

    def _safer(self, text: str, stricter: str, mark: str) -> str:
        """The stricter marks also hide harmless text that a template may look for, and then its output differs."""
        if stricter.replace(mark, "") == text.replace(mark, ""):
            return stricter
        found, trusted = (collections.Counter(self._encoder.whole_tokens(each, mark)) for each in (text, stricter))
        for token in (found - trusted).keys() & (self._turn_markers - self._kept):
            raise RequestError(f"The chat template makes the control token {quoted(token)} of a message. Reword it.")
        return text

    def _render(self, messages: list[Message], arguments: Variables) -> str:
        return self._template.render(self._defaults | arguments | {"messages": messages})

    def _probe(self, messages: list[Any]) -> str:
        """Nothing if the template refuses it, as many refuse a system message or a tool."""
        for tools in (None, [{"type": "function", "function": _TOOL}]):
            for spelling in (with_parsed_arguments(messages), messages):
                with contextlib.suppress(Refused):
                    return self._render(spelling, {"tools": tools, "add_generation_prompt": False})
        return ""

    @functools.cached_property
    def _shows_calls(self) -> dict[str | None, bool]:
        """By the content beside the call. A template that refuses the made-up call has the benefit of the doubt."""
        texts = {
            each: self._probe([_USER, _ASSISTANT | {"content": each, "tool_calls": [_CALL]}])
            for each in ("a", "", None)
        }
        return {content: _SOUGHT in text or (not text and content is not None) for content, text in texts.items()}

    @functools.cached_property
    def _drops_data(self) -> bool:
        text = self._probe([_USER, _ASSISTANT | {"tool_calls": [_CALL]}, _RESULT | {"content": {"x": _SOUGHT * 2}}])
        return bool(text) and _SOUGHT * 2 not in text

    @functools.cached_property
    def _kept(self) -> set[str]:
        """The control tokens that an assistant's own text may hold."""

        def is_edited(token: str) -> bool:
            text = self._probe([_USER, _ASSISTANT | {"content": f"x{token}y"}, _USER])
            return bool(text) and f"x{token}y" not in text

        edited = set(filter(is_edited, self._written))  # such as the end of the reasoning, where it splits an answer
        observed = {*self._of_tool_call[:-1], *edited, *(token.replace("/", "", 1) for token in edited)}
        named = {token for token in self._control if _OF_AN_ANSWER.search(token)}
        kept = ((observed - self._turn_markers) | named) & (self._control - self._ends)
        return {token for token in kept if not _OF_A_RESULT.search(token)}

    @functools.cached_property
    def _starts(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        return starts_of(self._control), starts_of(self._control - self._kept)

    @functools.cached_property
    def _brackets(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        return brackets_of(self._control, ()), brackets_of(self._control, self._kept)

    @functools.cached_property
    def _middles(self) -> re.Pattern[str]:
        """Finds a text that would be a token between a template's brackets, as a role or a key may stand.

        A bare word is left alone where the template may need it: to compare it, or to make a role's own token of it.
        """
        middle = {token: re.sub(r"^\W+|\W+$", "", token) for token in self._control}
        bare = {middle[token] for token in self._written | self._turn_markers} - {*_ROLES, *self._template.keys}
        names = any_of(filter(None, middle.values()))
        bracketed = rf"[^\w\s]+(?=(?:{names})(?!\w))|(?=(?:{names})[^\w\s])\w"
        return re.compile(rf"\A\s*(?:{bracketed}|(?=(?:{any_of(filter(None, bare))})\s*\Z)\w)")


def _with_one_text(message: Message) -> Message:
    """gpt-oss's template writes a call's content as analysis, and refuses reasoning beside it."""
    if not (message.get("tool_calls") and message["content"] and message.get("thinking")):
        return message
    return message | {"thinking": f"{message['thinking']}\n\n{message['content']}", "content": ""}


def _marked(message: Message, hide: Hide) -> Message:
    def mark(value: Any, is_answer: bool) -> Any:
        return edit_strings(value, lambda text: hide(text, is_answer))

    written = ("content", *REASONING_FIELDS) if message["role"] == "assistant" else ()
    return {mark(key, False): mark(value, key in written) for key, value in message.items()}


def _with_cut(message: Message, field: str, cut: str) -> Message:
    """The space after the cut tells whether the template trims the text."""
    if not isinstance(text := message.get(field), str):
        raise RequestError(f"continue_final_message needs text in the last message's {quoted(field)}.")
    fields = [name for name in REASONING_FIELDS if message.get(name) == text] if field in REASONING_FIELDS else [field]
    return message | dict.fromkeys(fields, f"{text}{cut} ")


def _up_to(cut: str, text: str) -> str:
    before, found, after = text.rpartition(cut)
    if not found:
        raise Refused("continue_final_message is set, but the chat template leaves out the end of the last message.")
    return (before if after.startswith(" ") else before.rstrip()).replace(f"{cut} ", "").replace(cut, "")
