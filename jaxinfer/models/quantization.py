"""Which of a model's matrices are quantised, and how."""

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax

from jaxinfer.core.quoting import quoted
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import model_specs
from jaxinfer.models.families.family import Published
from jaxinfer.models.weights import Schemes, TensorSlice
from jaxinfer.parallel.rules import MeshShape
from kernels_pallas.quantized.weight import Factor, Scheme

OPTIONS = ("fp8", "int8", "int4", "none")
INT4_GROUP = 32
# As in published checkpoints. They are small, or choose among experts or tokens, where a small error changes much.
LEFT_WIDE: tuple[str, ...] = ("embedding", "head", "router", "shared_gate", "delta.step", "delta.strength", "mtp.join")
LEFT_WIDE += ("latent.up",)  # decoding multiplies by its transpose too, for which it would be widened in every step
LEFT_WIDE += ("attention.indexer", "norm.down", "norm.up", "norm.gains")  # the last three gate the residual streams

Chooser = Callable[[list[TensorSlice]], Scheme | None]  # from the pieces of one role


def check_quantization(quantization: Any, *, may_be_none: bool = False) -> None:
    if not (isinstance(quantization, str) and quantization in OPTIONS) and not (may_be_none and quantization is None):
        raise ValueError(f"quantization={quoted(quantization)} is not one of {', '.join(OPTIONS)}.")


def with_quantization(config: ModelConfig, quantization: Any) -> ModelConfig:
    """Matrices that are already of that kind stay as they are."""
    check_quantization(quantization)
    if config.quantization == quantization == "fp8":  # which is how ji.load is asked for block FP8 as it is stored
        return config
    if quantization == "none":  # a rounded copy of the embedding has values of its own
        return dataclasses.replace(
            config.with_schemes(()), tied_head=config.tied_head and "head" not in dict(config.schemes)
        )

    def chooser(schemes: Schemes) -> Chooser:
        present = dict(schemes)

        def choose(pieces: list[TensorSlice]) -> Scheme | None:
            role, inputs = pieces[0].role, pieces[0].shape[-1]
            if role in present and (present[role].kind == quantization or role.endswith(LEFT_WIDE)):
                return present[role]
            group = math.gcd(INT4_GROUP, inputs) if quantization == "int4" else inputs
            return None if role.endswith(LEFT_WIDE) else Scheme(quantization, (Factor("bfloat16", group),))

        return choose

    specs = model_specs(config, MeshShape())
    of_mtp = choose_schemes(specs.mtp, chooser(config.mtp.schemes)) if config.mtp else ()
    schemes = dict(choose_schemes(dataclasses.replace(specs, mtp=None), chooser(config.schemes)))
    # The head bears int8 well, and a small model spends a fifth of a step on it. A tied embedding stays as it is.
    if quantization == "int8" and not (config.tied_head and "embedding" in schemes):
        schemes.setdefault("head", Scheme("int8", (Factor("bfloat16", config.hidden_size),)))
    return config.with_schemes(tuple(sorted(schemes.items())), of_mtp)


def with_chosen_schemes(config: ModelConfig, stored: Any, choose: Chooser, published: Published = None) -> ModelConfig:
    specs = model_specs(config, MeshShape(), stored, published)
    return config.with_schemes(
        choose_schemes(dataclasses.replace(specs, mtp=None), choose), choose_schemes(specs.mtp, choose)
    )


def choose_schemes(specs: Any, choose: Chooser) -> Schemes:
    by_role = collections.defaultdict(list)
    for spec in jax.tree.leaves(specs):
        for piece in spec.pieces:
            by_role[piece.role].append(piece)
    return tuple((role, scheme) for role in sorted(by_role) if role and (scheme := choose(by_role[role])))
