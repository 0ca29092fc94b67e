"""Expert parallelism: tokens travel to the ranks that hold their experts, and the results travel back.

With R ranks and a capacity of M tokens a rank, every buffer is sized from R x M alone. A token goes once to each rank
that it needs, so a rank receives at most R x M tokens, and no routing can drop one.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.core import display
from jaxinfer.core.limits import MAX_EXPERTS, MAX_TOKENS
from jaxinfer.core.quoting import quoted
from jaxinfer.core.validation import check_count
from jaxinfer.parallel.rules import divisors

NO_EXPERT = -1
CAPACITY = "max_dispatch_tokens_per_rank"


@struct.dataclass
class Dispatched:
    """The work for one rank's experts, from `ji.dispatch`.

    Attributes:
        tokens: `[ranks * max_dispatch_tokens_per_rank * top_k, hidden]`, a row for each choice of one of this rank's
            experts. The rows are sorted by expert, and followed by zeros.
        tokens_per_expert: How many of those rows belong to each of this rank's experts.
        row_of_choice, misrouted, axis_name: What `ji.combine` needs to send the results back. They are for internal
            use.
    """

    tokens: Float[Array, "ranks*capacity*top_k hidden"]
    tokens_per_expert: Int[Array, " local_experts"]
    row_of_choice: Int[Array, "ranks capacity top_k"]  # past the real rows where the choice is not for this rank
    misrouted: Bool[Array, " tokens"]
    axis_name: str | None = struct.field(pytree_node=False)

    def __repr__(self) -> str:
        return display.line(self, "tokens", "tokens_per_expert")


def dispatch(
    tokens: Float[Array, "tokens hidden"],
    expert_ids: Int[Array, "tokens top_k"],
    *,
    num_experts: int,
    max_dispatch_tokens_per_rank: int,
    axis_name: str | None = "ep",
) -> Dispatched:
    """Sends this rank's tokens to the ranks that hold their experts, for an expert-parallel layer of your own.

    Call it on every rank, under `jax.shard_map`, and bring the results back with `ji.combine`. The buffers are large
    enough for any routing, so no token is dropped.

    Args:
        tokens: `[tokens, hidden]`, the activations of this rank's tokens. There may be none.
        expert_ids: `[tokens, top_k]`, the experts that each token goes to. -1 means no expert. Any other id out of
            range makes its token NaN in `ji.combine`.
        num_experts: The number of experts on all ranks together. Rank r holds the r-th run of them.
        max_dispatch_tokens_per_rank: The most tokens that any rank sends, which sets the size of the buffers.
        axis_name: The axis of the mesh that the experts are split over. With None there is a single rank, and no
            `shard_map` is needed.

    Returns:
        A `Dispatched`, with the work for this rank's experts.

    Raises:
        ValueError: There are more tokens than `max_dispatch_tokens_per_rank`, or the ranks do not divide the experts.

    Example:
        >>> tokens, expert_ids = jnp.array([[1.0], [2.0]]), jnp.array([[0, 3], [0, -1]])
        >>> work = ji.dispatch(tokens, expert_ids, num_experts=4, max_dispatch_tokens_per_rank=2, axis_name=None)
        >>> work.tokens_per_expert.tolist(), work.tokens[:, 0].tolist()
        ([2, 0, 0, 1], [1.0, 2.0, 1.0, 0.0])
    """
    capacity = check_count(CAPACITY, max_dispatch_tokens_per_rank, maximum=MAX_TOKENS)
    tokens, expert_ids = jnp.asarray(tokens), jnp.asarray(expert_ids)
    shapes_agree = tokens.ndim == expert_ids.ndim == 2 and len(tokens) == len(expert_ids)
    if not shapes_agree or not jnp.issubdtype(expert_ids.dtype, jnp.integer):
        raise ValueError(
            "dispatch takes tokens [tokens, hidden] and integer expert_ids [tokens, top_k], "
            f"not {list(tokens.shape)} and {expert_ids.dtype} {list(expert_ids.shape)}."
        )
    _check_capacity("dispatch", len(tokens), capacity)
    ranks = _count_ranks(axis_name)
    local_experts = experts_per_rank(check_count("num_experts", num_experts, maximum=MAX_EXPERTS), ranks)

    expert_ids = expert_ids.astype(jnp.int32)
    ids = _pad(expert_ids, capacity, NO_EXPERT) - local_experts * jnp.arange(ranks, dtype=jnp.int32)[:, None, None]
    for_rank = (ids >= 0) & (ids < local_experts)  # [ranks, capacity, top_k]
    ids = _exchange(jnp.where(for_rank, ids, local_experts), axis_name)  # past the last expert, to sort last
    received = _exchange(jnp.where(for_rank.any(axis=2)[..., None], _pad(tokens, capacity, 0), 0), axis_name)

    sorted_ids, order = lax.sort_key_val(ids.reshape(-1), jnp.arange(ids.size, dtype=jnp.int32))
    rows = received.reshape(ranks * capacity, -1)[order // ids.shape[2]]
    return Dispatched(
        tokens=jnp.where((sorted_ids < local_experts)[:, None], rows, 0),
        tokens_per_expert=jnp.zeros(local_experts, jnp.int32).at[sorted_ids].add(1, mode="drop"),
        row_of_choice=jnp.zeros_like(order).at[order].set(jnp.arange(ids.size, dtype=jnp.int32)).reshape(ids.shape),
        misrouted=((expert_ids < NO_EXPERT) | (expert_ids >= num_experts)).any(axis=1),
        axis_name=axis_name,
    )


def combine(
    expert_outputs: Float[Array, "rows outputs"], weights: Float[Array, "tokens top_k"], dispatched: Dispatched
) -> Float[Array, "tokens outputs"]:
    """Brings the experts' outputs back to the ranks that sent the tokens, and sums them for each token.

    Call it on every rank, after `ji.dispatch`.

    Args:
        expert_outputs: `[rows, outputs]`, with a row for each of `dispatched.tokens`. Those past the real ones may hold
            anything.
        weights: `[tokens, top_k]`, the weight of each choice in the `expert_ids` that this rank dispatched.
        dispatched: What `ji.dispatch` returned.

    Returns:
        An array `[tokens, outputs]` with the weighted sum for each token that this rank sent.

    Example:
        >>> tokens, expert_ids = jnp.array([[1.0], [2.0]]), jnp.array([[0, 3], [0, -1]])
        >>> work = ji.dispatch(tokens, expert_ids, num_experts=4, max_dispatch_tokens_per_rank=2, axis_name=None)
        >>> outputs = 10 * work.tokens  # your experts go here
        >>> ji.combine(outputs, jnp.array([[0.5, 0.5], [1.0, 0.0]]), work).tolist()
        [[10.0], [20.0]]
    """
    if not isinstance(dispatched, Dispatched) or not jnp.issubdtype(jnp.result_type(expert_outputs), jnp.floating):
        raise ValueError("combine takes the experts' floating-point outputs, the weights, and what dispatch returned.")
    ranks, capacity, top_k = dispatched.row_of_choice.shape
    expert_outputs, weights = jnp.asarray(expert_outputs), jnp.asarray(weights)
    _check_capacity("combine", len(weights), capacity)
    expected = (len(dispatched.tokens),), (len(dispatched.misrouted), top_k)
    if (expert_outputs.shape[:-1], weights.shape) != expected:
        raise ValueError(
            f"combine takes expert_outputs [{len(dispatched.tokens)}, outputs] and weights {list(expected[1])}, "
            f"to match its dispatch, not {list(expert_outputs.shape)} and {list(weights.shape)}."
        )

    sent = jnp.broadcast_to(_pad(weights.astype(jnp.float32), capacity, 0), (ranks, capacity, top_k))
    real = dispatched.row_of_choice < dispatched.tokens_per_expert.sum()
    shares = jnp.where(real, _exchange(sent, dispatched.axis_name), 0)[..., None]
    partial = (shares * jnp.where(real[..., None], expert_outputs[dispatched.row_of_choice], 0)).sum(axis=2)
    returned = _exchange(partial.astype(expert_outputs.dtype), dispatched.axis_name)
    total = returned.sum(axis=0, dtype=jnp.float32)[: len(weights)]
    return jnp.where(dispatched.misrouted[:, None], jnp.nan, total).astype(expert_outputs.dtype)


def experts_per_rank(num_experts: int, ranks: int) -> int:
    if num_experts % ranks:
        raise ValueError(f"ep={ranks} does not divide the {num_experts} experts. ep can be {divisors(num_experts)}.")
    return num_experts // ranks


def capacity_for(step_tokens: int, ranks: int) -> int:
    """Each rank dispatches its own share of a step's tokens."""
    return -(-step_tokens // ranks)


def buffer_bytes(capacity: int, ranks: int, top_k: int, token_bytes: int) -> int:
    """What is sent and what is received, and a row for each choice into and out of the experts."""
    return 2 * ranks * capacity * (1 + top_k) * token_bytes


def _check_capacity(entry: str, num_tokens: int, capacity: int) -> None:
    if num_tokens > capacity:
        raise ValueError(
            f"{entry} got {num_tokens} tokens on a rank, and {CAPACITY}={capacity}. "
            f"Raise it to {num_tokens}, or send fewer tokens at a time."
        )


def _count_ranks(axis_name: str | None) -> int:
    try:
        return 1 if axis_name is None else lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"dispatch must run under a jax.shard_map over {quoted(axis_name)}. For a single rank, pass axis_name=None."
        ) from None


def _pad(rows: jax.Array, capacity: int, value: int) -> jax.Array:
    return jnp.pad(rows, ((0, capacity - len(rows)), (0, 0)), constant_values=value)


def _exchange(by_rank: jax.Array, axis_name: str | None) -> jax.Array:
    return by_rank if axis_name is None else lax.all_to_all(by_rank, axis_name, 0, 0, tiled=True)
