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
    logits: Float[Array, "seqs vocab"]  # f32, after the sequence's last new token; 0 if it took none
    status: Int[Array, " seqs"]  # a sequence that is not OK is left as it was
    tokens_per_expert: ExpertLoad
    kernels: KernelReport = struct.field(pytree_node=False)

    def __repr__(self) -> str:
        return display.line(self, "logits", "status")

    def _repr_html_(self) -> str:
        return display.card("StepOutput", display.fields_of(self, "logits", "status", "tokens_per_expert"))


@struct.dataclass
class GenerateOutput:
    """Rows are batch x n, prompt-major. Padding is token 0 with log-probability 0."""

    tokens: Int[Array, "rows max_new_tokens"]  # new ones only; a stop token is the last
    logprobs: Float[Array, "rows max_new_tokens"]  # before penalties, temperature and truncation
    lengths: Int[Array, " rows"]  # of `tokens`
    top_tokens: Int[Array, "rows max_new_tokens logprobs"]  # the likeliest first
    top_logprobs: Float[Array, "rows max_new_tokens logprobs"]
    sequences: Int[Array, "rows length+max_new_tokens"]  # prompt and completion, with no gap
    completion_mask: Bool[Array, "rows length+max_new_tokens"]
    stopped: Bool[Array, " rows"]  # ended on a stop token, not on a limit or an error
    status: Int[Array, " rows"]
    num_drafted: Int[Array, " rows"]
    num_accepted: Int[Array, " rows"]
    accepted_mask: Bool[Array, "rows max_new_tokens"]  # whether a token is an accepted draft
    drafted_by_position: Int[Array, "rows K"]
    accepted_by_position: Int[Array, "rows K"]
    tokens_per_expert: ExpertLoad
    kernels: KernelReport = struct.field(pytree_node=False)

    @property
    def sequence_logprobs(self) -> Float[Array, "rows length+max_new_tokens"]:
        """`logprobs` in the columns that their tokens have in `sequences`, and 0 elsewhere."""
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
