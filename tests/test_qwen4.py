"""Qwen4's own mechanisms, beyond what tests/test_families.py asks of every family."""

import copy
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxinfer as ji
from jaxinfer.checkpoint import shards, weight_files
from jaxinfer.engine.config import EngineConfig
from jaxinfer.models.families import read_config
from kernels_pallas import sparse_attention
from kernels_pallas.paged_attention import TokenSplit
from tests.engine.audit import SIZES, audit, greedy, ids, programs_run
from tests.engine.test_mixed import stagger
from tests.speculation.scripted import scripted
from tests.test_families import logprobs_after
from tests.tiny import CONFIGS, Reference, assert_close, random_tokens

EOS = 7
TOKENS = random_tokens(2, 45)
TOKENS[0, [0, 9, 10, 30]] = TOKENS[1, [5, 21, 23, 41]] = EOS
NGRAMS = "model.layers.0.ple.ple_embedding"


@pytest.fixture(scope="module")
def model(checkpoint):
    return ji.load(checkpoint("qwen4_moe"), dtype="float32")


@pytest.fixture(scope="module")
def reference(checkpoint):
    return Reference(checkpoint("qwen4_moe"), attn_implementation="eager")


@pytest.fixture
def edited(checkpoint, tmp_path):
    def edit(change_tensors=dict, **entries):
        folder = shutil.copytree(checkpoint("qwen4_moe"), tmp_path / "edited", dirs_exist_ok=True)
        tensors = change_tensors(safetensors.numpy.load_file(folder / "model.safetensors"))
        safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | entries))
        return folder

    return edit


def assert_same_weights(model, other):
    assert all(map(np.array_equal, jax.tree.leaves(model), jax.tree.leaves(other)))


@pytest.mark.parametrize(("least", "heads", "x64"), [(20_000_000, 8, False), (20_000_000, 8, True), (10**9, 1, False)])
def test_the_hash_at_the_published_sizes(least, heads, x64):
    import torch
    import transformers
    from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextNGramEmbedding

    entries = {"vocab_size": 248320, "ngram_vocab_size_base": least, "heads_per_ngram": heads, "ple_embed_dim": 16}
    entries = CONFIGS["qwen4_exp"] | entries | {"ngram_size": 3}
    with torch.device("meta"):
        theirs = Qwen4ExpTextNGramEmbedding(transformers.AutoConfig.for_model(**copy.deepcopy(entries)), 16, 2, 1)
    multipliers = transformers.models.qwen4_exp.modeling_qwen4_exp._build_layer_multipliers(248320, 3, 1, 5).numpy()
    tokens = np.random.default_rng(0).integers(0, 248320, (5000, 3))
    tokens[:2] = [[0], [248319]]
    hashes = np.bitwise_xor.accumulate(tokens * multipliers, axis=1)[:, 1:].repeat(heads, axis=1)

    ours = dict(read_config(entries).ngrams)[2]
    with jax.enable_x64(x64):
        rows = jax.jit(ours.hash)(tokens.astype(np.int32))
    np.testing.assert_array_equal(rows, hashes % theirs.head_vocab_sizes + theirs.head_offsets)
    assert ours.rows == theirs.ngram_embedding.num_embeddings


def test_the_best_blocks_over_several_spans_with_ties_and_spoiled_free_slots(monkeypatch):
    monkeypatch.setattr(sparse_attention.paged, "SPAN_BLOCKS", 4)
    rng, positions = np.random.default_rng(0), np.array([[52, 53, 54], [4, 5, -1]], np.int32)
    queries, keys = (rng.integers(-2, 3, shape).astype(np.float32) for shape in ((2, 3, 2, 4), (2, 70, 4)))
    keys[0, 55:] = keys[1, 6:] = np.nan
    table, pages = rng.permutation(28).reshape(2, 14), np.empty((28, 1, 1, 5, 4), np.float32)
    pages[table, 0, 0] = keys.reshape(2, 14, 5, 4)
    arrays = map(jnp.asarray, (queries, pages, table, positions))
    _, blocks = sparse_attention.best_blocks_in_pages(*arrays, block_size=3, count=7, split=TokenSplit(1, 5), rank=0)
    for (tile, column), position in np.ndenumerate(positions):
        scores = np.maximum(queries[tile, column] @ keys[tile, 2 : position + 1 : 3].T, 0).sum(axis=0)
        best = np.argsort(-scores, kind="stable")[:7].tolist()
        assert blocks[tile, column].tolist() == best + [-1] * (7 - len(best))


def test_n_grams_start_again_after_an_eos_and_each_packed_sequence_stands_alone(model, reference):
    sizes = [20, 1, 2, 22]  # so that blocks do not start at multiples of their size
    expected = [reference.logits(part) for part in np.split(TOKENS, np.cumsum(sizes)[:-1], axis=1)]
    segments = np.tile(np.repeat(np.arange(4), sizes), (2, 1))
    assert_close(ji.forward(model, TOKENS, segment_ids=segments), np.concatenate(expected, axis=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        ("qwen4_moe", {}, {"page_size": 64}),
        ("qwen4_moe", {"dcp": 4}, {"page_size": 1}),
        ("qwen4_exp", {"tp": 2, "dcp": 2}, {"page_size": 8, "dcp_interleave": 2}),
    ],
)
def test_a_cache_full_of_nan_at_every_length(checkpoint, name, sizes, options):
    model = ji.load(checkpoint(name), dtype="float32", mesh=ji.make_mesh(**sizes) if sizes else None)
    expected, cache = (
        Reference(checkpoint(name)).logits(TOKENS),
        ji.init_cache(model, num_seqs=2, max_model_len=48, **options),
    )
    spoil = jax.jit(lambda pools: jax.tree.map(lambda x: x + (np.nan if x.dtype == np.float32 else 5), pools))
    cache = cache.replace(groups={key: each.replace(pools=spoil(each.pools)) for key, each in cache.groups.items()})
    cache, _ = ji.prefill(model, cache, TOKENS[:, :8], [1, 8])
    for step in range(37):
        places = np.arange(2), np.array([1, 8]) + step
        cache, output = ji.decode_step(model, cache, TOKENS[places])
        assert_close(output.logits, expected[places])


@pytest.mark.slow
def test_equal_scores_choose_the_same_blocks_on_every_path():
    """With one head, half of the blocks score 0."""
    config = CONFIGS["qwen4"] | {"indexer_n_heads": 1, "indexer_budget": 24}
    model = jax.tree.map(lambda x: x * 8, ji.random_model(config, dtype="float32"))
    expected, model = ji.forward(model, TOKENS), ji.reshard(model, ji.make_mesh(dcp=2))
    cache, _ = ji.prefill(model, ji.init_cache(model, num_seqs=2, max_model_len=48, page_size=4), TOKENS[:, :26])
    for column in range(26, 45):
        cache, output = ji.decode_step(model, cache, TOKENS[:, column])
        assert_close(output.logits, expected[:, column])


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{}, {"dcp": 2, "ep": 2}], ids=["one device", "mesh"])
def test_mixed_steps_with_drafts_and_a_prefix_hit(model, reference, monkeypatch, sizes):
    prompts = [TOKENS[0, :11].tolist(), TOKENS[1, :38].tolist()]
    expected = [reference.greedy(prompt, 26, eos_token_id=None) for prompt in prompts]
    drafter = scripted([prompts[0] + expected[0] + [0] * 27, prompts[1] + expected[1]], [3, 0, 1, -1, 2])
    monkeypatch.setattr(EngineConfig, "mixes", True)  # as an accelerator does
    model = ji.reshard(model, ji.make_mesh(**sizes)) if sizes else model
    llm = ji.LLM(model, num_speculative_tokens=3, drafter=drafter, **SIZES | {"num_pages": 40})
    llm.warm_up([4])
    programs = programs_run(monkeypatch)
    completions = [*stagger(llm, *prompts, greedy(26)), *llm.generate(prompts[1], greedy(26))]
    assert "mixed" in [program.kind for program in programs] and completions[2].num_cached_tokens == 37
    assert ids(completions) == [*expected, expected[1]]
    for each in completions:
        wanted = logprobs_after(reference, each.prompt_token_ids, each.token_ids)
        np.testing.assert_allclose(each.logprobs, wanted, atol=1e-4)
    assert all(each.num_drafted > each.num_accepted > 5 for each in completions[1:])
    audit(llm)


@pytest.mark.slow
def test_streams_attention_and_experts_can_be_read(model, reference):
    asked = dict.fromkeys(["output_hidden_states", "output_attentions", "output_router_logits"], True)
    with reference.torch.no_grad():
        theirs = reference.model(reference.torch.tensor(TOKENS).long(), **asked)
    assert_close(ji.hidden_states(model, TOKENS, layers=range(2)), np.stack(theirs.hidden_states[:2]))
    assert_close(ji.hidden_states(model, TOKENS, layers=[-1])[0], theirs.hidden_states[2])
    assert_close(probabilities := ji.attention_probs(model, TOKENS)[0], theirs.attentions[0])
    assert (probabilities[:, :, -2] > 0).sum(axis=-1).tolist() == [[14] * 6] * 2  # four blocks of three, and two more
    chosen = np.argsort(-np.stack(theirs.router_logits), axis=-1)[..., :3]
    np.testing.assert_array_equal(ji.expert_choices(model, TOKENS).ids.reshape(chosen.shape), chosen)


@pytest.mark.slow
def test_a_hook_gets_all_the_streams(model, checkpoint):
    vector, theirs = np.linspace(-1, 1, 3 * 48, dtype=np.float32), Reference(checkpoint("qwen4_moe"))
    theirs.model.model.layers[0].register_forward_hook(lambda _, __, output: output + theirs.torch.tensor(vector))
    hooks = jax.tree_util.Partial(lambda vector, layer, hidden, _: hidden if layer else hidden + vector, vector)
    (completion,) = ji.LLM(model, hooks=hooks, **SIZES).generate(TOKENS[0].tolist(), greedy(4))
    np.testing.assert_allclose(completion.logprobs, logprobs_after(theirs, TOKENS[0], completion.token_ids), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_bfloat16_is_as_near_float32_as_in_transformers(checkpoint, reference, kv_cache_dtype):
    """Rounding changes some choices of blocks and experts in any implementation, so the typical error is compared."""
    model, expected = ji.load(checkpoint("qwen4_moe"), dtype="bfloat16"), reference.logits(TOKENS)[:, 20:]
    cache, ours = ji.init_cache(model, num_seqs=2, max_model_len=48, kv_cache_dtype=kv_cache_dtype), []
    cache, _ = ji.prefill(model, cache, TOKENS[:, :20])
    for column in range(20, 45):
        cache, output = ji.decode_step(model, cache, TOKENS[:, column])
        ours.append(output.logits)
    theirs = type(reference.model).from_pretrained(
        checkpoint("qwen4_moe"), dtype="bfloat16", experts_implementation="eager"
    )
    theirs = theirs(reference.torch.tensor(TOKENS).long()).logits.detach().float().numpy()[:, 20:]
    assert np.median(np.abs(np.stack(ours, axis=1) - expected)) < 1.25 * np.median(np.abs(theirs - expected))


@pytest.mark.slow
def test_a_step_copies_no_pool(model):
    cache = ji.init_cache(model, num_seqs=3, max_model_len=512, num_pages=1000)
    step = jax.jit(ji.decode_step, donate_argnums=1).lower(model, cache, np.ones(3, np.int32)).compile()
    assert (
        step.memory_analysis().temp_size_in_bytes < cache.groups["sparse_attention"].pools[1]["index_pages"].nbytes / 8
    )


def test_the_report_says_what_has_no_kernel(model):
    report = ji.select_kernels(model)
    assert report["sparse_attention"].backend == "plain" and "longer than 14" in report["sparse_attention"].reason
    assert "sigmoid" in report["gated_delta_mixer"].reason and "hyper-connections" in report["add_norm"].reason


@pytest.mark.filterwarnings("error")
def test_a_checkpoint_with_an_image_encoder_keeps_its_text_models_eos(model, edited, tmp_path):
    folder = edited(lambda old: {name.replace("model.", "model.language_model.", 1): old[name] for name in old})
    text = json.loads((folder / "config.json").read_text())
    outer = {"model_type": "qwen4_moe", "architectures": ["Qwen4MoeForConditionalGeneration"], "eos_token_id": 9}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text, "vision_config": {"depth": 1}}))
    nested = ji.load(folder, dtype="float32")
    assert_same_weights(nested, model)
    assert nested.config.ngrams == model.config.ngrams and nested.config.stop_token_ids == (3, EOS, 9)

    ji.save(nested, tmp_path / "saved")
    theirs, report = type(Reference(tmp_path / "saved").model).from_pretrained(
        tmp_path / "saved", output_loading_info=True
    )
    assert theirs.config.eos_token_id[0] == EOS and not any(report.values())


def test_the_table_may_be_whole_or_cut_otherwise(model, edited):
    def whole(tensors):
        shards = [tensors.pop(f"{NGRAMS}.ngram_embedding.shard_{index}.weight") for index in range(12)]
        return tensors | {f"{NGRAMS}.ngram_embedding.weight": np.concatenate(shards)}

    assert_same_weights(ji.load(edited(whole), dtype="float32"), model)
    assert_same_weights(ji.load(edited(split_ngram_parts=5), dtype="float32"), model)


@pytest.mark.parametrize("ranks", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_a_table_is_saved_a_part_at_a_time(model, monkeypatch, tmp_path, ranks):
    table, on_host, sizes = model.layers[0].ngrams.table.weight, shards._on_host, []
    monkeypatch.setattr(weight_files, "SHARD_BYTES", table.nbytes // 3)
    monkeypatch.setattr(shards, "_on_host", lambda weight: sizes.append(weight.shape) or on_host(weight))
    ji.save(ji.reshard(model, ji.make_mesh(tp=ranks)) if ranks > 1 else model, tmp_path / "saved")
    assert sizes and table.shape not in sizes
    assert_same_weights(ji.load(tmp_path / "saved", dtype="float32"), model)


def test_a_stored_hash_that_is_not_the_configs_is_refused(edited):
    with pytest.raises(ji.CheckpointError, match="layer_multipliers differs from what the config gives"):
        ji.load(edited(seed=1))


def test_an_mtp_head_is_left_out_and_refused(edited):
    head = {"mtp.fc_hidden.weight": np.ones((48, 48), np.float32)}
    with pytest.warns(UserWarning, match="left out. An MTP head is not implemented for a model with hyper-connections"):
        model = ji.load(edited(lambda tensors: tensors | head, mtp_num_hidden_layers=1, num_mtp_layers=1))
    with pytest.raises(ValueError, match=r"hyper-connections\. Use drafter='ngram'"):
        ji.LLM(model, num_speculative_tokens=2, drafter="mtp")


def test_calls_that_need_more_say_so(model):
    with pytest.raises(ValueError, match=r"144 wide.*48 wide.*layers=\[-1\]"):
        ji.hidden_states(model, TOKENS)
    with pytest.raises(ValueError, match="give them beside inputs_embeds"):
        ji.forward(model, inputs_embeds=np.zeros((1, 3, 48), np.float32))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"output_gate_type": "relu"}, "output_gate_type='relu'"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads=2"),
        ({"indexer_budget": None}, "indexer_budget is missing"),
        ({"indexer_budget": 13}, "must divide its indexer_budget, 13"),
        ({"indexer_head_dim": 6}, "indexer_head_dim is 6"),
        ({"ple_layer_ids": [2]}, "ple_layer_ids must name layers of linear attention"),
        ({"ple_layer_ids": [0]}, "counted from 1"),
        ({"eos_token_id": None}, "eos_token_id must name a token"),
        ({"seed": "a"}, "seed must be an integer"),
        ({"ngram_size": 1}, "ngram_size and ple_conv_kernel_size must be at least 2"),
        ({"ple_conv_kernel_size": 18}, "at most 64"),
        ({"ple_embed_dim": 31}, "must divide its ple_embed_dim, 31"),
        ({"ngram_vocab_size_base": 10**9}, "ngram_vocab_size_base gives"),
    ],
)
def test_bad_options_are_named(entries, message):
    with pytest.raises(ji.CheckpointError, match=message):
        read_config(CONFIGS["qwen4_exp"] | entries)
