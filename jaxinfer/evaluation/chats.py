"""Conversations as the strings that lm-eval wants, in which a message still cannot forge a turn."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from jaxinfer.core.warning import warn
from jaxinfer.text.conversation import Conversation, Message, read_messages
from jaxinfer.text.pairs import common_length
from jaxinfer.text.sandbox import Refused
from jaxinfer.text.tokenizer import Tokenizer


class GuardedChat(str):
    """A chat in which a message spells a control token. lm-eval hands it back as it is, also from its request cache."""

    forged: list[int]  # the start of the string's tokens, to the last that is wrong
    safe: list[int]  # and what they should be


def guarded(text: str, tokens: list[int]) -> list[int]:
    """The tokens of a context, with any control tokens that its messages spelled turned back into text."""
    if not isinstance(text, GuardedChat):
        return tokens
    start = 0 if tokens[: len(text.forged)] == text.forged else 1  # a BOS may have been added
    return tokens[:start] + text.safe + tokens[start + len(text.forged) :]


class Chats:
    def __init__(self, tokenizer: Tokenizer, arguments: Mapping[str, Any]) -> None:
        self._tokenizer, self._variables = tokenizer, dict(arguments)
        self._name = self._variables.pop("chat_template", None)

    @property
    def source(self) -> str:
        name = self._name or "default"
        return self._tokenizer._sources.get(name, self._name or "")

    @property
    def fingerprint(self) -> str:
        """A hash of all that a rendered chat depends on, since a tokenizer need not have a name."""
        vocabulary = self._tokenizer.convert_ids_to_tokens(list(range(self._tokenizer.vocab_size)))
        facts = [self.source, self._variables, self._tokenizer._named_tokens, vocabulary]
        return hashlib.sha256(json.dumps(facts, default=repr).encode()).hexdigest()[:16]

    def choose(self, name: str) -> None:
        if self._tokenizer._sources.keys() == {"default"}:  # as in `--apply_chat_template True`, which lm-eval allows
            warn(f"The checkpoint has only one chat template, so {name!r} chooses nothing.")
        else:
            self._tokenizer._select_template(name, None)
            self._name = name

    def render(self, messages: Conversation, opens_a_turn: bool) -> str:
        checked = read_messages(messages)
        try:
            return self._render(checked, opens_a_turn)
        except Refused:
            others = [message for message in checked if message["role"] != "system"]
            if len(others) in (0, len(checked)):
                raise
            text = self._render(others, opens_a_turn)
            warn("The chat template refuses the system message, so it is left out.")
            return text

    def _render(self, messages: list[Message], opens_a_turn: bool) -> str:
        texts = []  # decoding the tokens would not do, as some tokenizers add spaces

        def keep(text: str) -> None:
            texts.append((text, self._tokenizer.encode(text, add_special_tokens=False)))

        template = self._tokenizer._select_template(self._name, self._variables.get("tools"))
        variables = self._variables | {"add_generation_prompt": opens_a_turn}
        safe = template.encode(messages, variables, None if opens_a_turn else "content", keep)
        ((text, plain),) = texts
        if plain == safe:
            return text
        # The common end is left out, since scoring moves the white space there to the continuation.
        end, chat = common_length(plain[::-1], safe[::-1]), GuardedChat(text)
        chat.forged, chat.safe = plain[: len(plain) - end], safe[: len(safe) - end]
        return chat
