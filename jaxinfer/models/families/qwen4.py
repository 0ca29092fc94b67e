"""Qwen4: Qwen3.5's layers between hyper-connections, with sparse attention and, beside experts, n-gram embeddings."""

import dataclasses
import functools
import itertools

from jaxinfer.cache.tiles import TILE_WIDTH
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.limits import MAX_HEADS, MAX_TOKENS
from jaxinfer.core.validation import is_integer
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families.common import (
    check_divides,
    count_layers,
    read_attention,
    read_decoder,
    read_mixers,
    read_moe,
)
from jaxinfer.models.families.family import QWEN_VARIANTS, Family
from jaxinfer.models.families.qwen3_5 import DELTA_NAMES, read_delta, read_pattern
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.models.layers import ngram_hash
from jaxinfer.models.layers.decoder_layer import MixerConfig
from jaxinfer.models.layers.gated_delta_net import GatedDeltaConfig
from jaxinfer.models.layers.hyper_connection import HyperConnectionConfig
from jaxinfer.models.layers.indexer import IndexerConfig
from jaxinfer.models.layers.moe import MoEConfig, SoftmaxRouter
from jaxinfer.models.layers.ngram_embedding import NgramConfig
from jaxinfer.models.layers.sparse_attention import SparseAttentionConfig

_CONNECTIONS = {
    "mixer_norm": "attn_hyper_connection",
    "feed_forward_norm": "mlp_hyper_connection",
    "final_norm": "hyper_connection_mixer",
}
_PARTS = {
    "": "hc_norm",
    ".down": "input_mix_weight_down",
    ".up": "input_mix_weight_up",
    ".gains": "block_inject_weight",
}
_NAMES = {
    **DELTA_NAMES,
    **{
        role + part: f"{module}.{name}.weight" for role, module in _CONNECTIONS.items() for part, name in _PARTS.items()
    },
    "attention.indexer": "self_attn.indexer.index_qk_proj.weight",
    **{f"indexer.{part}_norm": f"self_attn.indexer.{part[0]}_layernorm.weight" for part in ("query", "key")},
    "ngram.embedding": "ple.ple_embedding.ngram_embedding.shard_{}.weight",
    "ngram.multipliers": "ple.ple_embedding.layer_multipliers",
    "ngram.primes": "ple.ple_embedding.ngram_heads_vocab_sizes",
    "ngram.offsets": "ple.ple_embedding.ngram_heads_offsets",
    **{f"ngram.{part}": f"ple.{part}_proj.weight" for part in ("key", "value")},
    **{f"ngram.{part}_norm": f"ple.norm_{part}.weight" for part in ("query", "key", "conv")},
    "ngram.conv": "ple.conv1d.weight",
}
_WHOLE_TABLE = {"ngram.embedding": "ple.ple_embedding.ngram_embedding.weight"}
_INDEXER = {"indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}


def read_dense(reader: ConfigReader) -> ModelConfig:
    reader.lift("text_config")
    reader.assume(indexer_n_heads=16, **_INDEXER)
    return _read(reader, "qwen4")


def read_with_experts(family: str, defaults: dict[str, int], reader: ConfigReader) -> ModelConfig:
    own_stops = ConfigReader(reader.section("text_config")).items("eos_token_id", int)
    reader.lift("text_config")
    if own_stops and own_stops[:1] != (stops := reader.items("eos_token_id", int))[:1]:
        reader.put("eos_token_id", list(dict.fromkeys(own_stops + stops)))  # n-grams end at the text model's first
    reader.assume(num_experts=512, num_experts_per_tok=10, **defaults)
    reader.passes_over("intermediate_size", "number_of_conv_states")
    router, size = SoftmaxRouter(reader.flag("norm_topk_prob", True)), reader.count("shared_expert_intermediate_size")
    moe = read_moe(reader, "num_experts", "moe_intermediate_size", router=router, shared_size=size, shared_gate=True)
    config = _read(reader, family, [moe] * count_layers(reader))
    return dataclasses.replace(config, ngrams=_read_ngrams(reader, config))


def _read(reader: ConfigReader, family: str, feed_forwards: list[MoEConfig] | None = None) -> ModelConfig:
    reader.passes_over("mtp", "num_mtp_layers", "mtp_layer_types")  # the loader goes by the tensors
    reader.require("output_gate_type", "sigmoid", "silu", "swish", None)
    reader.require("attention_bias", False)
    reader.require("indexer_kv_heads", 1)
    delta = dataclasses.replace(read_delta(reader), sigmoid_gate=reader.take("output_gate_type") == "sigmoid")
    full, max_model_len = read_attention(reader, head_dim=256, partial_rotary=1.0, qk_norm=True, gated=True)
    budget, block_size = (reader.count(f"indexer_{key}", maximum=MAX_TOKENS) for key in ("budget", "compress_ratio"))
    check_divides("indexer_compress_ratio", block_size, "indexer_budget", budget)
    heads, dim = (reader.count(f"indexer_{key}", maximum=MAX_HEADS) for key in ("n_heads", "head_dim"))
    if dim < (turned := 2 * len(full.rotary.frequencies)):
        raise CheckpointError(f"The config's indexer_head_dim is {dim}; it must hold the {turned} rotary dimensions.")
    indexer = IndexerConfig(heads, dim, block_size, budget // block_size, full.rotary)
    sparse = SparseAttentionConfig(**vars(full), indexer=indexer)
    kinds: dict[str, MixerConfig] = {"linear_attention": delta}
    kinds |= dict.fromkeys(["indexed_attention", "qwen_sparse_attention", "full_attention"], sparse)
    mixers = read_mixers(reader, kinds, read_pattern(reader))
    config = read_decoder(reader, family, mixers, max_model_len, feed_forwards=feed_forwards, norm_offset=1.0)
    streams, rank = reader.count("hc_count", 4, maximum=MAX_HEADS), reader.count("hc_lowrank", 320)
    return dataclasses.replace(config, connection=HyperConnectionConfig(streams, rank, config.norm))


def _read_ngrams(reader: ConfigReader, config: ModelConfig) -> tuple[tuple[int, NgramConfig], ...]:
    order, per_order = reader.count("ngram_size", 3), reader.count("heads_per_ngram", 8, maximum=MAX_HEADS)
    size, taps = reader.count("ple_embed_dim", config.hidden_size), reader.count("ple_conv_kernel_size", 4)
    least = reader.count("ngram_vocab_size_base", 20_000_000, maximum=ngram_hash.MAX_ROWS)
    multiple, seed = reader.count("make_ngram_vocab_size_divisible_by", 128), reader.take("seed", 1234)
    shards = reader.count("split_ngram_parts", 512, maximum=MAX_HEADS)
    if not (layers := sorted(set(reader.items("ple_layer_ids", int)))):
        return ()
    linear = [at for at, mixer in enumerate(config.mixers, 1) if isinstance(mixer, GatedDeltaConfig)]
    stops, heads = reader.items("eos_token_id", int), (order - 1) * per_order
    demands = {
        "ple_layer_ids must name layers of linear attention, counted from 1": set(layers) <= set(linear),
        "eos_token_id must name a token, at which n-grams end": stops and 0 <= stops[0] < config.vocab_size,
        "seed must be an integer": is_integer(seed),
        "ngram_size and ple_conv_kernel_size must be at least 2": min(order, taps) >= 2,
        f"ngram_size times (ple_conv_kernel_size - 1) must be at most {TILE_WIDTH}": order * (taps - 1) <= TILE_WIDTH,
        f"n-gram heads must be at most {MAX_HEADS:,} in all layers together": heads * len(layers) <= MAX_HEADS,
    }
    for demand in (demand for demand, is_met in demands.items() if not is_met):
        raise CheckpointError(f"The config's {demand}.")
    check_divides("n-gram heads", heads, "ple_embed_dim", size)
    primes, found = ngram_hash.primes_from(least), []
    for nth, layer in enumerate(layers):
        multipliers = ngram_hash.draw_multipliers(seed + 10007 * nth, order, config.vocab_size)
        hashed = ngram_hash.NgramHash(multipliers, tuple(itertools.islice(primes, heads)))
        if (rows := -(-sum(hashed.primes) // multiple) * multiple) > ngram_hash.MAX_ROWS:
            raise CheckpointError(f"The config's ngram_vocab_size_base gives {rows:,} rows; 2**31 - 1 are the most.")
        assert config.connection
        found.append((layer - 1, NgramConfig(hashed, rows, shards, size, stops[0], taps, config.connection)))
    return tuple(found)


DENSE = Family(read_dense, _NAMES)
WITH_EXPERTS, EXPERIMENTAL = (
    Family(functools.partial(read_with_experts, *each), _NAMES, [_WHOLE_TABLE, *QWEN_VARIANTS])
    for each in [("qwen4_moe", _INDEXER | {"indexer_n_heads": 4}), ("qwen4_exp", {})]
)
