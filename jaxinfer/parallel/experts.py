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
    """What one rank's experts have to do. Only `tokens` and `tokens_per_expert` are public."""

    tokens: Float[Array, "ranks*capacity*top_k hidden"]  # sorted by local expert, then zeros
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
    """Sends this rank's tokens to their experts. Call it on every rank, under `jax.shard_map`.

    Rank r holds the r-th run of the experts. Id -1 means no expert, and there may be no tokens at all. Any other id out
    of range makes its token NaN in `combine`. With `axis_name=None` there is one rank, and no `shard_map`.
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
    """Returns, for each token that this rank dispatched, the weighted sum of its experts' outputs.

    `expert_outputs` has a row for each of `dispatched.tokens`. Those past the real ones may hold anything.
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
