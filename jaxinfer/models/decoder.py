"""The model pytree, and the one decoder that runs it with or without a cache.

On a mesh the decoder runs under `shard_map` (see `spmd`), and sees one device's part of each array.
"""

import collections
import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxinfer.cache.view import LayerCache
from jaxinfer.core import display
from jaxinfer.core.devices import format_bytes
from jaxinfer.core.validation import is_donated, is_traced
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families import FAMILIES
from jaxinfer.models.families.family import Published
from jaxinfer.models.hooks import apply_hooks
from jaxinfer.models.layers.context import StepContext
from jaxinfer.models.layers.decoder_layer import Layer
from jaxinfer.models.layers.linear import Linear, embed
from jaxinfer.models.layers.low_rank import LowRank
from jaxinfer.models.layers.mtp import MTPHead
from jaxinfer.models.layers.norm import Residual, RMSNorm
from jaxinfer.models.layers.per_layer import LayerEmbeddings
from jaxinfer.models.layers.stack import run_layers
from jaxinfer.models.scope import WeightScope
from jaxinfer.models.weights import count_parameters, tensor, weights_of
from jaxinfer.parallel.mesh import describe_mesh
from jaxinfer.parallel.rules import MeshShape, Split
from kernels_pallas.quantized.weight import code_dtype, is_quantized

MaybeCache = TypeVar("MaybeCache", LayerCache, None)
ExpertLoad = Int[Array, "moe_layers experts"]  # real tokens routed to each expert
Watcher = Callable[[int, Layer, Residual], None]  # is shown each layer with its input, as they are traced


@struct.dataclass
class Model:
    """A language model, as a pytree whose leaves are its weights. Get one from `ji.load` or `ji.random_model`.

    It has no state, and is run by functions such as `ji.generate` and `ji.forward`. `jax.grad`, `jax.tree.map` and
    optax work on it as on any pytree. Pass it to a jitted function as an argument, because a model that the function
    closes over is compiled in as constants.

    Inside it, matrices are fused and split, so its leaves differ from mesh to mesh. To reach a weight by its published
    name, use `ji.state_dict`. In a quantised model, a matrix is a subtree of codes and scales that has the matrix's
    `shape` and `dtype`.

    Attributes:
        config: The static description of the architecture. Its public attributes are `vocab_size`, `max_model_len` and
            `stop_token_ids`.
        mesh: The `jax.sharding.Mesh` that it is split over, or None.
        embedding: The embedding matrix, `[vocab, hidden]`.
        layers: A tuple with the weights of each layer. What is inside one is private.
        final_norm: The norm after the last layer. It can be called on hidden states.
        head: The output matrix, `[vocab, hidden]`. If that is tied to the embedding, this is None or an int8 copy.
        mtp: The weights of the multi-token prediction (MTP) head, or None.
        vocab: How the vocabulary is split over the mesh. It is for internal use.

    Example:
        >>> halved = jax.tree.map(lambda weight: weight / 2, model)
        >>> halved.num_parameters == model.num_parameters
        True
    """

    embedding: Float[Array, "vocab hidden"]
    layers: tuple[Layer, ...]  # unrolled: stacked under a loop, they are copied out on every step
    final_norm: RMSNorm  # or a hyper-connection, which joins the streams
    head: Float[Array, "vocab hidden"] | None  # the output matrix; if tied to the embedding, None or an int8 copy
    mtp: MTPHead | None
    config: ModelConfig = struct.field(pytree_node=False)
    vocab: Split = struct.field(pytree_node=False)
    mesh: Mesh | None = struct.field(pytree_node=False, default=None)
    _adapter: Any = None  # its Updates. A program begins by moving them to the Linears, and to these two
    _embedding_lora: LowRank | None = None
    _head_lora: LowRank | None = None
    _positions: Any = None  # [max_model_len, hidden], where they are learned
    _layer_embeddings: LayerEmbeddings | None = None

    def __post_init__(self) -> None:
        if is_traced(self.embedding):
            origin = self.config.origin.in_this_trace()
            object.__setattr__(self, "config", dataclasses.replace(self.config, origin=origin))

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype that it computes in, which is that of its unquantised matrices."""
        return self.embedding.dtype

    @property
    def _bare(self) -> "Model":
        """The model without the low-rank factors of its adapter."""
        return self if self._adapter is None else dataclasses.replace(self, _adapter=None)

    @property
    def num_parameters(self) -> int:
        """The number of weights, without those of an MTP head or an adapter."""
        return count_parameters(self._bare) - count_parameters((self.mtp, self.head if self.config.tied_head else None))

    @property
    def has_mtp_head(self) -> bool:
        """Whether it has a multi-token prediction head, which can draft in speculative decoding."""
        return self.mtp is not None

    @property
    def _lm_head(self) -> Linear:
        return Linear(self.embedding if self.head is None else self.head, lora=self._head_lora)

    @property
    def _precision(self) -> str:
        return f"{self.config.quantization} with {self.dtype}" if self.config.quantization else str(self.dtype)

    def __repr__(self) -> str:
        size = f", {self.num_parameters:,} parameters, {self._precision}" if _holds_arrays(self) else ""
        mesh = "" if self.mesh is None else f", {describe_mesh(self.mesh)}"
        adapter = "" if self._adapter is None else ", with an adapter"
        return f"Model({self.config.family}, {len(self.layers)} layers{size}{mesh}{adapter})"

    def _repr_html_(self) -> str:
        config, facts = self.config, {}
        if _holds_arrays(self):
            size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))
            facts["weights"] = f"{self.num_parameters:,} parameters in {self._precision}, {format_bytes(size)}"
        facts |= {
            "layers": ", ".join(f"{n} of {kind}" for kind, n in collections.Counter(map(repr, self.layers)).items()),
            "experts": next((f"{moe.top_k} of {moe.num_experts} for each token" for moe in config.mixtures), "none"),
            "hidden size": f"{config.hidden_size:,}",
            "vocabulary": f"{config.vocab_size:,}",
            "maximum length": f"{config.max_model_len:,}",
            "MTP head": "yes" if self.has_mtp_head else "no",
            "mesh": "none" if self.mesh is None else describe_mesh(self.mesh),
        }
        return display.card(f"Model: {config.family}", facts)


def _holds_arrays(model: Model) -> bool:
    """A tree of this shape may also hold labels, masks or shardings."""
    return all(map(display.has_shape, [getattr(model.embedding, "codes", model.embedding), *jax.tree.leaves(model)]))


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise ValueError(f"model must come from ji.load or ji.random_model, not be a {type(model).__name__}.")
    weights = weights_of(model)
    dtypes = {weight.dtype.name for weight in weights if is_quantized(weight) or weight.ndim > 1}
    quantized = list(filter(is_quantized, weights))
    if (quantized and len(dtypes) > 1) or any(each.codes.dtype != code_dtype(each.kind) for each in quantized):
        raise ValueError(
            "This quantised model was cast, or its codes were computed with. Give the dtype to ji.load, or first "
            "widen the model with ji.quantize(model, 'none')."
        )
    if len(dtypes) > 1:
        raise ValueError(f"The model's matrices are a mix of {' and '.join(sorted(dtypes))}. Cast them all to one.")


def check_not_donated(model: Model, advice: str = "Pass the model that the donating function returned.") -> None:
    if is_donated(model):
        raise ValueError(f"The model's weights were donated to a jitted function, or deleted. {advice}")


def model_specs(
    config: ModelConfig, mesh: MeshShape, stored: Container[str] = (), published: Published = None
) -> Model:
    """The model with a WeightSpec in the place of each array, under the names that are `stored`, or published."""
    family, hidden, norm = FAMILIES[config.family], config.hidden_size, config.norm
    count, size = len(config.mixers), config.layer_embedding_size
    scope, mtp_scope = family.scopes(WeightScope("", (), hidden, mesh, stored, dict(config.schemes)), published, count)
    vocab = mesh.split("vocabulary entries", config.vocab_size)
    name = scope.name("embedding") if config.tied_head and not published else family.head
    head = scope.matrix("head", tensor(name, config.vocab_size, hidden))
    layers = [config.layer(index).specs(scope.layer(index)) for index in range(count)]
    for index, ngrams in config.ngrams:
        layers[index] = ngrams.added_to(layers[index], scope.layer(index))
    return Model(
        embedding=scope.tensor("embedding", config.vocab_size, hidden).split(0, vocab),
        layers=tuple(layers),
        final_norm=config.connection.specs(scope, "final_norm", hidden, writes=False)
        if config.connection
        else norm.specs(scope, "final_norm", hidden),
        head=None if config.tied_head and not head.scheme else head.split(0, vocab),
        mtp=config.mtp.specs(mtp_scope, norm, config.multipliers.residual) if config.mtp else None,
        config=config,
        vocab=vocab,
        _positions=scope.tensor("position_embedding", config.max_model_len, hidden)
        if config.learned_positions
        else None,
        _layer_embeddings=LayerEmbeddings.specs(scope, count, size, vocab, norm) if size else None,
    )


def stored_constants(config: ModelConfig, stored: Container[str] = ()) -> dict[str, np.ndarray]:
    """Tensors that are no weights, and that follow from the config. They have the names of those that are `stored`."""
    blank = WeightScope("", (), config.hidden_size, MeshShape(), stored)
    scope, _ = FAMILIES[config.family].scopes(blank, None, len(config.mixers))
    return dict(item for layer, ngrams in config.ngrams for item in ngrams.constants(scope.layer(layer)).items())


def run_decoder(
    model: Model,
    tokens: Int[Array, "tiles width"],
    caches: Sequence[MaybeCache],
    ctx: StepContext,
    embeddings: Float[Array, "tiles width hidden"] | None = None,
    watch: Watcher | None = None,
) -> tuple[Float[Array, "tiles width hidden"], list[MaybeCache], ExpertLoad]:
    """Returns the hidden states after the final norm, each layer's updated cache, and the experts' load."""
    multipliers, layers = model.config.multipliers, model.layers

    def entering(index: int, x: Residual) -> Residual:
        if watch and index < len(layers):
            watch(index, layers[index], x)
        return x

    def after(index: int, x: Residual) -> Residual:
        if ctx.hooks is not None:
            positions = ctx.positions if ctx.is_real is None else jnp.where(ctx.is_real, ctx.positions, -1)
            x = apply_hooks(ctx.hooks, index, x, positions)
        return entering(index + 1, x)

    if embeddings is None:  # padding enters as zeros, and so stays finite
        embeddings = embed(model.embedding, tokens := jnp.where(ctx.positions >= 0, tokens, -1), model.vocab)
        if model._embedding_lora:
            embeddings += model._embedding_lora.of_tokens(tokens, ctx.seqs)
    embeddings = embeddings.astype(model.dtype) * multipliers.embedding
    if model._positions is not None:
        embeddings += embed(model._positions, ctx.positions, Split("positions", len(model._positions)))
    if model.config.ngrams:
        ctx = dataclasses.replace(ctx, tokens=tokens)
    connection = model.config.connection  # each of its streams starts as the embedding
    x = Residual.start(jnp.tile(embeddings, connection.streams) if connection else embeddings, multipliers.residual)
    by_layer = model._layer_embeddings(tokens, embeddings, ctx) if model._layer_embeddings else None
    x, updated, loads = run_layers(layers, entering(0, x), caches, ctx, after, by_layer)
    return ctx.norm(x, model.final_norm)[1], updated, jnp.stack(loads) if loads else no_load(model)


def no_load(model: Model) -> ExpertLoad:
    mixtures = model.config.mixtures
    return jnp.zeros((len(mixtures), mixtures[0].num_experts if mixtures else 0), jnp.int32)


def compute_logits(model: Model, hidden: Float[Array, "... hidden"], ctx: StepContext) -> Float[Array, "... vocab"]:
    logits = ctx.linear(hidden, model._lm_head, jnp.float32)
    return model.vocab.gather(model.config.multipliers.of_logits(logits), axis=-1)
