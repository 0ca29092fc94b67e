"""A typical schema to time, over a made-up vocabulary, since a preset has no tokenizer."""

import json
import random
import string

from jaxinfer.checkpoint.tokenizer import make_tokenizer
from jaxinfer.sampling.params import SamplingParams
from jaxinfer.text.tokenizer import Tokenizer

_FIELDS = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "role": {"enum": ["author", "editor", "reader"]},
    "email": {"type": ["string", "null"]},
    "active": {"type": "boolean"},
}
_ITEM = {"type": "object", "properties": _FIELDS, "required": [*_FIELDS]}
SCHEMA = {"type": "array", "items": _ITEM, "minItems": 1}


def made_up_tokenizer(vocab_size: int) -> Tokenizer:
    """Single characters, and then random words of 2 to 12."""
    rng, tokens = random.Random(0), dict.fromkeys(string.printable)
    while len(tokens) < vocab_size:
        tokens["".join(rng.choices(string.ascii_lowercase * 2 + ' _-.,":', k=rng.randint(2, 12)))] = None
    model = {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}, "merges": []}
    return make_tokenizer(
        {"tokenizer.json": json.dumps({"model": model, "decoder": {"type": "Fuse"}})}, "the benchmark"
    )


def endless(max_tokens: int) -> SamplingParams:
    """A stop token must wait for the end of the schema. With these two, only a comma can follow an item."""
    stops, structure = [string.printable.index(each) for each in "] "], {"json": SCHEMA}
    return SamplingParams(
        temperature=0, max_tokens=max_tokens, ignore_eos=True, stop_token_ids=stops, structured_outputs=structure
    )
