"""The sequences that a head learns from: the user's texts, and the model's own generations."""

from typing import Any

from jaxinfer.api.llm import LLM
from jaxinfer.api.prompts import check_vocabulary, encode_prompts
from jaxinfer.checkpoint.origins import own_tokenizer
from jaxinfer.core.quoting import quoted
from jaxinfer.models.decoder import Model
from jaxinfer.sampling.params import SamplingParams
from jaxinfer.text.tokenizer import Tokenizer, check_tokenizer
from jaxinfer.training.batches import Example

DEFAULT_SAMPLING = SamplingParams(temperature=0.9, max_tokens=144)
ROWS = 64  # a CPU too generates fastest in a wide batch


def gather_examples(
    model: Model,
    texts: Any,
    prompts: Any,
    tokenizer: Tokenizer | None,
    sampling: SamplingParams,
    seed: int,
    progress: bool | None,
) -> list[Example]:
    if tokenizer is not None:
        check_tokenizer(tokenizer)
    tokenizer = tokenizer or own_tokenizer(model)
    examples = [Example(tokens, 0) for tokens in encode_prompts([] if texts is None else texts, tokenizer)]
    for index, example in enumerate(examples):
        check_vocabulary(example.tokens, f"Text {index}", model.config.vocab_size)
    if encoded := encode_prompts([] if prompts is None else prompts, tokenizer):
        if not isinstance(sampling, SamplingParams) or sampling.max_tokens is None:
            raise ValueError(f"sampling must be a SamplingParams with max_tokens, not {quoted(sampling)}.")
        length = min(max(map(len, encoded)) + sampling.max_tokens, model.config.max_model_len)
        with LLM(model, tokenizer=tokenizer, seed=seed, max_model_len=length, max_num_seqs=ROWS) as llm:
            completions = llm.generate(encoded, sampling, progress=progress)
        examples += [
            Example(each.prompt_token_ids + each.token_ids, len(each.prompt_token_ids)) for each in completions
        ]
    return examples
