"""Makes a Tokenizer of a checkpoint's files, which spread it over a vocabulary, lists of tokens and chat templates."""

import json
import os
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import tokenizers

from jaxinfer.checkpoint import tokenizer_classes
from jaxinfer.checkpoint.filenames import CONFIG, TEMPLATES_FOLDER, TOKENIZER_FILES, VOCABULARY_FILES
from jaxinfer.checkpoint.gguf.source import open_source
from jaxinfer.checkpoint.source import Source, parse_object
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.quoting import excerpt, quoted
from jaxinfer.core.warning import warn
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.text.tokenizer import Tokenizer

Files = Mapping[str, str]  # text by path, within a checkpoint
_DEFINITION, _SETTINGS, _NAMES, _TEMPLATE, _ADDED = TOKENIZER_FILES
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(path: str | os.PathLike[str], *, revision: str | None = None) -> Tokenizer:
    """Loads a checkpoint's tokenizer and chat templates, without its weights.

    Args:
        path: A Hub id, a folder or a GGUF file.
        revision: A branch, a tag or a commit, when the source is a Hub id.

    Returns:
        A `Tokenizer`.

    Raises:
        CheckpointError: The checkpoint cannot be found, or has no tokenizer in a form that jaxinfer reads.

    Example:
        >>> tokenizer = ji.load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> tokenizer.has_chat_template
        True
    """
    source = open_source(path, revision)
    return make_tokenizer(required_tokenizer_files(source), source.name)


def required_tokenizer_files(source: Source) -> dict[str, str]:
    if not has_vocabulary(files := tokenizer_files(source)):
        raise CheckpointError(
            f"{source.name} has no {_DEFINITION}, and no {' with '.join(VOCABULARY_FILES)}. "
            "To make one of a tokenizer.model, load it with transformers' AutoTokenizer and call save_pretrained."
        )
    return files


def has_vocabulary(files: Files) -> bool:
    return _DEFINITION in files or files.keys() >= {*VOCABULARY_FILES}


def tokenizer_files(source: Source) -> dict[str, str]:
    """All that the tokenizer is made of, completed so that it means the same in any other folder."""
    files = source.tokenizer_texts()
    given = _object(files, _SETTINGS, source.name)
    settings = dict(given)
    if "added_tokens_decoder" in settings and not settings.get("eos_token"):  # transformers would then skip this file
        settings = _object(files, _NAMES, source.name) | settings
    if has_vocabulary(files) and _DEFINITION not in files and not settings.get("tokenizer_class"):
        settings["tokenizer_class"] = tokenizer_classes.class_of_model(source.json(CONFIG) or {})
    return files if settings == given else files | {_SETTINGS: json.dumps(settings, indent=2) + "\n"}


def stop_tokens_of_tokenizer(files: Files, checkpoint: str) -> set[int]:
    """The EOS token's id. Most configs list it, which spares parsing the vocabulary."""
    settings = _settings(files, checkpoint)
    eos = _content(settings.get("eos_token"))
    if listed := {
        index for index, token in _listed_tokens(files, settings, checkpoint).items() if token.content == eos
    }:
        return listed
    eos_id = make_tokenizer(files, checkpoint).eos_token_id if eos and has_vocabulary(files) else None
    return set() if eos_id is None else {eos_id}


def make_tokenizer(files: Files, checkpoint: str) -> Tokenizer:
    settings = _settings(files, checkpoint)
    try:
        if _DEFINITION in files:
            backend = tokenizer_classes.from_definition(files[_DEFINITION], settings)
        else:
            backend = tokenizer_classes.from_vocabulary(files["vocab.json"], files["merges.txt"], settings)
    except Exception as error:  # the library raises nothing narrower
        name = _DEFINITION if _DEFINITION in files else " with ".join(VOCABULARY_FILES)
        raise CheckpointError(f"{name} of {checkpoint} is not a tokenizer: {excerpt(str(error))}") from error
    named = _named_tokens(settings)
    _add_tokens(backend, _listed_tokens(files, settings, checkpoint), settings, checkpoint)
    if _DEFINITION not in files:
        tokenizer_classes.add_bos_and_eos(backend, named, settings)
    return Tokenizer(backend, named, _templates(files, settings, checkpoint), settings.get("response_template"))


def _object(files: Files, name: str, checkpoint: str) -> dict[str, Any]:
    return parse_object(files[name], f"{name} of {checkpoint}") if name in files else {}


def _settings(files: Files, checkpoint: str) -> dict[str, Any]:
    """As in transformers, the older special_tokens_map.json counts only where the newer list is absent."""
    settings = _object(files, _SETTINGS, checkpoint)
    names = {} if "added_tokens_decoder" in settings else _object(files, _NAMES, checkpoint)
    usual = tokenizer_classes.default_tokens(settings).items()  # not those that this vocabulary lacks
    return (
        {name: token for name, token in usual if any(f'"{token}"' in text for text in files.values())}
        | settings
        | names
    )


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Such as {"eos_token": "<|im_end|>"}."""
    extra = settings.get("extra_special_tokens")
    tokens = {name: token for name, token in settings.items() if name.endswith("_token")}
    tokens |= extra if isinstance(extra, dict) else {}
    return {name: text for name, token in tokens.items() if (text := _content(token))}


def _special_tokens(settings: Mapping[str, Any]) -> list[Any]:
    """In the order in which transformers gives them ids, if they have none."""
    named, extra = _named_tokens(settings), settings.get("extra_special_tokens")
    order = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    others = extra if extra and isinstance(extra, list) else settings.get("additional_special_tokens")
    tokens = [settings.get(name, named[name]) for name in dict.fromkeys([*order, *named]) if name in named]
    return [token for token in tokens + (others if isinstance(others, list) else []) if _content(token)]


def _listed_tokens(files: Files, settings: Mapping[str, Any], checkpoint: str) -> dict[int, tokenizers.AddedToken]:
    """The added tokens by id, from the lists outside tokenizer.json."""
    if "added_tokens_decoder" in settings:
        entries = ConfigReader(settings).section("added_tokens_decoder").items()
        return {int(index): _added_token(token) for index, token in entries if index.isdecimal() and _content(token)}
    special = set(map(_content, _special_tokens(settings)))
    return {
        index: _added_token(text, special=text in special)
        for text, index in _object(files, _ADDED, checkpoint).items()
        if text and type(index) is int
    }


def _add_tokens(
    backend: tokenizers.Tokenizer,
    listed: dict[int, tokenizers.AddedToken],
    settings: Mapping[str, Any],
    checkpoint: str,
) -> None:
    known, named = backend.get_added_tokens_decoder(), set(_named_tokens(settings).values())
    if "added_tokens_decoder" not in settings:  # tokenizer.json says more than added_tokens.json
        listed = {index: token for index, token in listed.items() if index not in known}
    new = [token for index, token in sorted(listed.items()) if repr(token) != repr(known.get(index))]
    for token in new:
        token.special |= token.content in named
    present = {token.content for token in [*known.values(), *new]}
    new += [_added_token(token, special=True) for token in _special_tokens(settings) if _content(token) not in present]
    backend.add_tokens(new)
    for index, token in listed.items():
        if (actual := backend.token_to_id(token.content)) != index:
            warn(
                f"{checkpoint} lists the token {quoted(token.content)} as {index}, but in its vocabulary it is "
                f"{actual}, as in transformers. Its tokenizer's files may come from different models."
            )
            break


def _added_token(token: Any, **flags: bool) -> tokenizers.AddedToken:
    given = {flag: bool(token[flag]) for flag in _FLAGS if flag in token} if isinstance(token, Mapping) else {}
    flags = given | flags
    return tokenizers.AddedToken(_content(token), **{"normalized": not flags.get("special")} | flags)


def _content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, Mapping) else token
    return content if isinstance(content, str) else None


def _templates(files: Files, settings: Mapping[str, Any], checkpoint: str) -> dict[str, str]:
    """By name. Files take the place of the config's templates."""
    stored = settings.get("chat_template") or {}
    if isinstance(stored, list) and all(isinstance(entry, Mapping) for entry in stored):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored}
    templates = stored if isinstance(stored, dict) else {"default": stored}
    in_files = {PurePosixPath(path).stem: text for path, text in files.items() if path.startswith(TEMPLATES_FOLDER)}
    if in_files or files.get(_TEMPLATE):
        templates = {"default": files.get(_TEMPLATE) or templates.get("default")} | in_files
    if not all(isinstance(text, str | None) for text in templates.values()):
        raise CheckpointError(f"The chat_template of {checkpoint} must be text, or a list of named templates.")
    return {name: text for name, text in templates.items() if text}
