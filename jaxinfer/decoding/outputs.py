"""What the pure steps and `generate` return."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.core import display
from jaxinfer.core.kernel_report import KernelReport
from jaxinfer.core.status import Status
from jaxinfer.models.decoder import ExpertLoad


@struct.dataclass
class StepOutput:
    """What `ji.prefill` and `ji.decode_step` return beside the new cache.

    Attributes:
        logits: `[sequences, vocab]` in float32, after each sequence's last new token. They are not checked for NaN. A
            sequence that took no token has logits of 0, so read `status` if the cache can run out of pages.
        status: `[sequences]`, a `Status` for each. A sequence that is not `OK` is left as it was.
        tokens_per_expert: `[layers with experts, experts]`, the tokens that were routed to each expert.
        kernels: Which back end ran each operation, in the form that `ji.select_kernels` returns.
    """

    logits: Float[Array, "seqs vocab"]
    status: Int[Array, " seqs"]
    tokens_per_expert: ExpertLoad
    kernels: KernelReport = struct.field(pytree_node=False)

    def __repr__(self) -> str:
        return display.line(self, "logits", "status")

    def _repr_html_(self) -> str:
        return display.card("StepOutput", display.fields_of(self, "logits", "status", "tokens_per_expert"))


@struct.dataclass
class GenerateOutput:
    """What `ji.generate` returns: a pytree of arrays with a row for each sample.

    There are `batch * n` rows, and the samples of one prompt are next to each other. Padding is token 0 with
    log-probability 0. Below, K is `num_speculative_tokens`.

    Attributes:
        tokens: `[rows, max_new_tokens]`, the new tokens only. If a stop token ended a row, it is the last.
        logprobs: `[rows, max_new_tokens]`, their log-probabilities before penalties, temperature and truncation.
        lengths: `[rows]`, the number of new tokens in each row.
        top_tokens: `[rows, max_new_tokens, logprobs]`, the likeliest tokens at each position, the likeliest first. The
            `logprobs` of the `SamplingParams` sets how many.
        top_logprobs: Their log-probabilities, in the same shape.
        sequences: `[rows, length + max_new_tokens]`, each prompt and its completion with no gap between them, ready for
            `ji.token_logprobs`.
        completion_mask: True where `sequences` holds a generated token.
        stopped: `[rows]`, whether the row ended on a stop token, and not on a limit or an error.
        status: `[rows]`, a `Status` for each row.
        num_drafted: `[rows]`, how many drafts were verified.
        num_accepted: `[rows]`, how many of those were accepted.
        accepted_mask: For each of `tokens`, whether it was an accepted draft.
        drafted_by_position: `[rows, K]`, how many drafts were verified as the first of their step, as the second, and
            so on.
        accepted_by_position: `[rows, K]`, how many of each of those were accepted.
        tokens_per_expert: `[layers with experts, experts]`, the tokens that were routed to each expert over the whole
            call. Each of `n` samples counts its prompt, though that runs only once.
        kernels: Which back end ran each operation, in the form that `ji.select_kernels` returns.
    """

    tokens: Int[Array, "rows max_new_tokens"]
    logprobs: Float[Array, "rows max_new_tokens"]
    lengths: Int[Array, " rows"]
    top_tokens: Int[Array, "rows max_new_tokens logprobs"]
    top_logprobs: Float[Array, "rows max_new_tokens logprobs"]
    sequences: Int[Array, "rows length+max_new_tokens"]
    completion_mask: Bool[Array, "rows length+max_new_tokens"]
    stopped: Bool[Array, " rows"]
    status: Int[Array, " rows"]
    num_drafted: Int[Array, " rows"]
    num_accepted: Int[Array, " rows"]
    accepted_mask: Bool[Array, "rows max_new_tokens"]
    drafted_by_position: Int[Array, "rows K"]
    accepted_by_position: Int[Array, "rows K"]
    tokens_per_expert: ExpertLoad
    kernels: KernelReport = struct.field(pytree_node=False)

    @property
    def sequence_logprobs(self) -> Float[Array, "rows length+max_new_tokens"]:
        """`logprobs` in the columns that their tokens have in `sequences`, and 0 under the prompt and the padding."""
        return _under_mask(self.logprobs, self.completion_mask)

    def __repr__(self) -> str:
        return display.line(self, "tokens", "lengths", "status")

    def _repr_html_(self) -> str:
        facts, table = display.fields_of(self, "tokens", "sequences", "status"), None
        vectors = self.lengths, self.stopped, self.status, self.num_drafted, self.num_accepted
        if display.readable(self.tokens, self.logprobs, ndim=2) and display.readable(*vectors, ndim=1):
            header = ["row", "new tokens", "length", "log-probability", "end", "drafts accepted"]
            table = display.Table(header, _rows(self), len(self.lengths))
        return display.card("GenerateOutput", facts, table)


@jax.jit
def _under_mask(values: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask, jnp.take_along_axis(values, jnp.cumsum(mask, axis=1) - 1, axis=1, mode="clip"), 0)


def _rows(output: GenerateOutput) -> Iterator[list[object]]:
    out = jax.device_get(output)
    for row, length in enumerate(out.lengths.astype(int).tolist()):
        # A shorter row has reached its own max_tokens or, in a Generation, is still running. The arrays do not say.
        end = "stop token" if out.stopped[row] else "length" if length == out.tokens.shape[1] else ""
        yield [
            row,
            display.first_values(out.tokens[row, :length].tolist()),
            length,
            f"{out.logprobs[row].sum():.4g}",
            end if out.status[row] == Status.OK else display.status_names(out.status[row : row + 1]),
            f"{out.num_accepted[row]} of {out.num_drafted[row]}",
        ]
