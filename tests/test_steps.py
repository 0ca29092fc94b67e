"""prefill and decode_step against the uncached model, on a hybrid so that both kinds of group take part."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfer as ji
from tests.tiny import CONFIGS, assert_close, random_tokens

TOKENS = random_tokens(3, 200)


@pytest.fixture(scope="module")
def expected(hybrid):
    return np.asarray(ji.forward(hybrid, TOKENS))


def poisoned(model, **options):
    """A cache whose free pages and slots all hold NaN."""
    cache = ji.init_cache(model, **{"num_seqs": 3, "max_model_len": 200} | options)
    return jax.tree.map(lambda x: jnp.full_like(x, jnp.nan) if x.dtype == jnp.float32 else x, cache)


def assert_decodes(model, cache, expected, steps):
    for _ in range(steps):
        at = np.arange(3), np.asarray(cache.lengths)
        cache, output = ji.decode_step(model, cache, TOKENS[at])
        assert_close(output.logits, expected[at])
    ji.check_cache(cache)
    return cache


def assert_same_cache(got, expected):
    jax.tree.map(np.testing.assert_array_equal, got, expected)


@pytest.mark.slow_except("63-16")
@pytest.mark.parametrize(
    ("chunk", "page_size"), [(1, 4), (2, 64), (3, 1), (7, 5), (63, 16), (64, 64), (128, 16), (200, 48), (1024, 64)]
)
def test_any_chunk_size_equals_forward(hybrid, expected, chunk, page_size):
    lengths = np.array([190, 1, 64])
    cache = poisoned(hybrid, page_size=page_size)
    cache, output = ji.prefill(hybrid, cache, TOKENS, lengths, max_num_batched_tokens=chunk)
    assert_close(output.logits, expected[np.arange(3), lengths - 1])
    assert_decodes(hybrid, cache, expected, steps=5)


@pytest.mark.slow
def test_a_prompt_split_at_every_position_equals_forward(hybrid, expected):
    empty = poisoned(hybrid, page_size=8)
    for splits in np.arange(132).reshape(-1, 3):
        cache, _ = ji.prefill(hybrid, empty, TOKENS, splits)
        rest = np.stack([np.roll(row, -split) for row, split in zip(TOKENS, splits, strict=True)])
        cache, output = ji.prefill(hybrid, cache, rest, 140 - splits)
        assert_close(output.logits, expected[:, 139])


def test_decoding_from_nothing_fills_every_page_and_slot(hybrid, expected):
    cache = assert_decodes(hybrid, poisoned(hybrid, page_size=8), expected, steps=200)
    assert [int(group.blocks.num_free) for group in cache.groups.values()] == [0, 0]
    with pytest.raises(ValueError, match="reach 201 tokens"):
        ji.decode_step(hybrid, cache, TOKENS[:, 0])
    after, output = jax.jit(ji.decode_step)(hybrid, cache, TOKENS[:, 0])
    assert output.status.tolist() == [ji.Status.TOO_LONG] * 3
    assert_same_cache(after, cache)


@pytest.mark.slow_except("2")
@pytest.mark.parametrize("width", [1, 2, 64, 130])
def test_padding_leaves_no_trace_in_the_state(hybrid, expected, width):
    padded = np.concatenate([TOKENS[:, :1], random_tokens(3, width - 1, seed=width)], axis=1)
    cache, _ = jax.jit(ji.prefill)(hybrid, poisoned(hybrid, page_size=8), padded, np.ones(3, np.int32))
    alone, _ = ji.decode_step(hybrid, poisoned(hybrid, page_size=8), TOKENS[:, 0])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), cache, alone)
    assert_decodes(hybrid, cache, expected, steps=2)


def test_an_inactive_sequence_is_untouched_and_an_old_cache_is_a_fork(hybrid, expected):
    start, _ = ji.prefill(hybrid, poisoned(hybrid, page_size=8), TOKENS, [8, 9, 10])
    assert_same_cache(ji.decode_step(hybrid, start, [1, -5, 3], active=[False] * 3)[0], start)
    assert_same_cache(ji.prefill(hybrid, start, TOKENS, [0, 0, 0])[0], start)

    cache, output = ji.decode_step(hybrid, start, [7, TOKENS[1, 9], 7], active=[False, True, False])
    assert cache.lengths.tolist() == [8, 10, 10] and not output.logits[0].any()
    assert_decodes(hybrid, cache, expected, steps=2)
    assert_decodes(hybrid, start, expected, steps=2)


def test_running_out_of_pages_leaves_the_sequence_as_it_was_until_another_is_released(hybrid, expected):
    cache = poisoned(hybrid, page_size=8, num_pages=3)
    cache, output = ji.prefill(hybrid, cache, TOKENS, [8, 30, 15])
    assert output.status.tolist() == [ji.Status.OK, ji.Status.OUT_OF_BLOCKS, ji.Status.OK]
    cache, output = ji.decode_step(hybrid, cache, TOKENS[[0, 1, 2], [8, 0, 15]])
    assert output.status.tolist() == [ji.Status.OUT_OF_BLOCKS, ji.Status.OUT_OF_BLOCKS, ji.Status.OK]
    assert cache.lengths.tolist() == [8, 0, 16]
    ji.check_cache(cache)

    cache = ji.release_sequences(cache, [False, False, True])
    cache, output = ji.decode_step(hybrid, cache, TOKENS[[0, 1, 2], [8, 0, 0]], active=[True, True, False])
    assert_close(output.logits[:2], expected[[0, 1], [8, 0]])
    ji.check_cache(cache)


def test_bad_traced_values_are_statuses(hybrid, expected):
    tokens = TOKENS.copy()
    tokens[0, 2] = -1
    cache, output = jax.jit(ji.prefill)(hybrid, poisoned(hybrid, page_size=8), tokens, jnp.array([5, 201, 5]))
    assert output.status.tolist() == [ji.Status.INVALID_TOKEN, ji.Status.INVALID_LENGTH, ji.Status.OK]
    assert cache.lengths.tolist() == [0, 0, 5]
    assert_close(output.logits[2], expected[2, 4])


def test_bad_concrete_values_are_errors(hybrid, no_compilation):
    cache = ji.init_cache(hybrid, num_seqs=3, max_model_len=100)
    other = jax.tree.map(lambda x: x.astype(jnp.bfloat16), hybrid)
    with no_compilation():
        for message, call in {
            "has 200 tokens, and at most 100": lambda: ji.prefill(hybrid, cache, TOKENS),
            "2 rows, and the cache has 3": lambda: ji.decode_step(hybrid, cache, [1, 2]),
            "Token id 500": lambda: ji.decode_step(hybrid, cache, [1, 2, 500]),
            "3 booleans": lambda: ji.release_sequences(cache, [0, 1, 2]),
            "another model, dtype": lambda: ji.decode_step(other, cache, [1, 2, 3]),
            "a mix of bfloat16 and float32": lambda: ji.forward(hybrid.replace(head=other.head), TOKENS),
            "not a tuple": lambda: ji.check_cache((cache, None)),
            "this model's 512": lambda: ji.init_cache(hybrid, num_seqs=1, max_model_len=513),
            "page_size=0": lambda: ji.init_cache(hybrid, num_seqs=1, max_model_len=8, page_size=0),
            "The cache needs": lambda: ji.init_cache(hybrid, num_seqs=1, max_model_len=8, num_pages=10**9),
            "cannot run": lambda: ji.decode_step(hybrid, cache, [1, 2, 3], kernels="pallas"),
            "not one of auto": lambda: ji.decode_step(hybrid, cache, [1, 2, 3], kernels="fast"),
            "this model's ops": lambda: ji.select_kernels(hybrid, kernels={"softmax": "plain"}),
        }.items():
            with pytest.raises(ValueError, match=message):
                call()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("width", [None, 128], ids=["decode_step", "prefill"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3_5_moe", {}), ("llama", {"num_key_value_heads": 1}), ("deepseek_v3", {})],
    ids=["hybrid", "one KV head", "latents"],
)
def test_temporary_memory_does_not_grow_with_the_pools(family, changes, width, dtype):
    model = ji.random_model(CONFIGS[family] | changes, dtype=dtype)
    step = jax.jit(ji.prefill if width else ji.decode_step, donate_argnums=1)
    small = jax.eval_shape(lambda: ji.init_cache(model, num_seqs=2, max_model_len=512, num_pages=64))

    def enlarged(path, x):
        per_block = any(name in jax.tree_util.keystr(path) for name in ("pools", "ref_counts", "free_stack"))
        return jax.ShapeDtypeStruct((x.shape[0] * 256, *x.shape[1:]), x.dtype) if per_block else x

    tokens = random_tokens(2, width) if width else random_tokens(2)
    before, after = (
        step.lower(model, cache, tokens).compile().memory_analysis().temp_size_in_bytes
        for cache in (small, jax.tree.map_with_path(enlarged, small))
    )
    assert after <= before + 4096  # the smallest pool grew by a megabyte


@pytest.mark.slow
def test_a_steps_work_does_not_follow_the_maximum_length():
    model = ji.random_model(CONFIGS["qwen3_5"] | {"max_position_embeddings": 2**16}, dtype="float32")

    def temporary_bytes(max_model_len):
        cache = jax.eval_shape(lambda: ji.init_cache(model, num_seqs=2, max_model_len=max_model_len, num_pages=1024))
        program = jax.jit(ji.decode_step, donate_argnums=1).lower(model, cache, random_tokens(2)).compile()
        return program.memory_analysis().temp_size_in_bytes

    table_bytes = 2 * 1024 * 4
    assert temporary_bytes(2**16) <= temporary_bytes(256) + 2 * table_bytes
