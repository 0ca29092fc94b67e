"""How many tokens a step may take, given the token budget and the experts' dispatch capacity."""

from jaxinfer.cache.options import StepOptions
from jaxinfer.core.limits import MAX_TOKENS
from jaxinfer.core.validation import check_count
from jaxinfer.models.config import ModelConfig
from jaxinfer.parallel.experts import CAPACITY, capacity_for


def chunk_budget(
    config: ModelConfig, options: StepOptions, max_num_batched_tokens: int | None, capacity: int | None
) -> int:
    """The most tokens in a prefill chunk, which shrinks to fit the user's dispatch capacity."""
    budget = 256 if options.platform == "cpu" else 4096
    if max_num_batched_tokens is not None:
        budget = min(check_count("max_num_batched_tokens", max_num_batched_tokens), MAX_TOKENS)
    return min(budget, dispatchable(config, options, capacity) or budget)


def check_decode_capacity(
    config: ModelConfig, options: StepOptions, num_seqs: int, capacity: int | None, num_drafts: int = 0
) -> None:
    """A decode step cannot shrink, so a capacity too small for it is refused."""
    limit, width = dispatchable(config, options, capacity), num_drafts + 1
    if limit is not None and num_seqs * width > limit:
        share = capacity_for(num_seqs * width, options.mesh.ep)
        drafts = f" with {num_drafts} drafts each and" if num_drafts else " with"
        fewer = f"decode at most {limit // width} sequences at once (max_num_seqs, in LLM)"
        raise ValueError(
            f"Decoding {num_seqs} sequences{drafts} ep={options.mesh.ep} dispatches {share} tokens on a rank, and "
            f"{CAPACITY}={capacity}. Raise it to {share}, or {fewer if limit >= width else 'draft fewer tokens'}."
        )


def dispatchable(config: ModelConfig, options: StepOptions, capacity: int | None) -> int | None:
    if capacity is None:
        return None
    limit = check_count(CAPACITY, capacity) * options.mesh.ep
    return limit if config.mixtures else None
