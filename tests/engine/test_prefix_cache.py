"""Hit counts are asserted beside the tokens, since a cache that never hits gives the right tokens too."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer.engine import prefix_cache
from tests.engine.audit import assert_snapshots_are_states, audit, drain, greedy, ids, solo
from tests.tiny import random_tokens
from tests.tiny_tokenizer import save_tokenizer

X, Y, Z = (random_tokens(40, seed=seed).tolist() for seed in (1, 2, 3))


def hit(llm, model, prompt, count=6):
    (completion,) = llm.generate(prompt, greedy(count))
    assert [completion.token_ids] == solo(model, prompt, greedy(count))
    audit(llm)
    return completion.num_cached_tokens


@pytest.mark.slow_except("0", "3")
@pytest.mark.parametrize("drafts", [0, 1, 3, 6])
def test_a_full_hit_gets_its_lookahead_blocks(engine, drafting, drafts):
    llm, params = engine(num_speculative_tokens=drafts), ji.SamplingParams(temperature=5, seed=0, max_tokens=50)
    params = dataclasses.replace(params, ignore_eos=True)
    llm.generate([Y, Z, Y[3:]], greedy(1))  # so that every block must be won from the cache
    (first,), (again,) = (llm.generate(X[:8], params) for _ in range(2))
    assert (first.num_cached_tokens, again.num_cached_tokens) == (0, 7)
    assert [first.token_ids] == [again.token_ids] == solo(drafting, X[:8], params)
    # Hot sampling accepts many drafts, so a head that wrote to no page, or read a wrong one, would show here.
    assert again.num_accepted == first.num_accepted >= 8 * bool(drafts)

    next(stream := llm.stream(X[:8], params))  # one step: it writes position 7, and its drafts the K - 1 after
    in_use = {name: use.in_use for name, use in llm.stats().pools.items()}
    assert in_use == {"full_attention": 2, "recurrent": 1} | (
        {"draft_attention": -(-(7 + drafts) // 4)} if drafts else {}
    )
    stream.close()


@pytest.mark.slow
def test_a_full_hit_runs_with_no_further_block_and_waits_when_none_is_free(engine, drafting):
    llm = engine(num_speculative_tokens=0, num_pages=4, max_model_len=16)
    assert [hit(llm, drafting, X[:7], 2) for _ in range(2)] == [0, 6]
    holder = llm.stream(X[:7], greedy(9))
    tokens = [next(holder).token_ids[0] for _ in range(7)]  # it now holds all four pages
    request = llm.add_request(X[:7], greedy(2))
    assert llm.step() == [] and llm.stats().num_waiting == 1 and llm.stats().pools["full_attention"].in_use == 4
    assert ids([drain(llm)[request, 0]]) == solo(drafting, X[:7], greedy(2))
    assert [tokens + [token for piece in holder for token in piece.token_ids]] == solo(drafting, X[:7], greedy(9))


@pytest.mark.slow
def test_a_full_hit_runs_in_a_pool_that_only_just_holds_it(engine, drafting):
    llm = engine(num_speculative_tokens=0, num_pages=4, max_model_len=16)
    assert [hit(llm, drafting, X[:15], 1) for _ in range(2)] == [0, 14]


@pytest.mark.slow
def test_every_snapshot_is_the_state_at_its_length(engine, drafting):
    llm = engine(max_num_batched_tokens=7, snapshot_interval=10, num_snapshots=12)
    llm.generate([X[:23], Y[:18]], greedy(5))
    assert assert_snapshots_are_states(llm, drafting) == [10, 10, 17, 20, 22, 22, 27]
    assert hit(llm, drafting, X[:21] + Z[:9]) == 20
    assert assert_snapshots_are_states(llm, drafting)[-2:] == [29, 35]


def test_a_hit_is_shorter_when_a_snapshot_is_gone_and_its_pages_are_kept(engine, drafting):
    llm = engine()
    assert hit(llm, drafting, X[:30]) == 0  # snapshots at 12, 24, 29 and 35
    assert hit(llm, drafting, [*X[:13], 5], 1) == 12  # two more, and the first is now recent
    assert hit(llm, drafting, Y[:14], 1) == 0  # three more, in the place of those at 24, 29 and 35
    assert llm.stats().pools["full_attention"].cached >= 8 + 4
    assert hit(llm, drafting, X[:30]) == 12


def test_the_last_draft_entry_depends_on_the_token_after_it(engine, drafting):
    for drafts, expected in ((0, 24), (3, 12)):
        llm = engine(num_speculative_tokens=drafts)
        hit(llm, drafting, X[:30], 1)
        assert hit(llm, drafting, X[:24] + Y[:5]) == expected


def test_a_shared_prefix_gets_a_snapshot_where_the_prompts_part(engine, drafting):
    llm = engine()
    assert [hit(llm, drafting, X[:22] + other[:5], 1) for other in (Y, Z, Y[9:])] == [0, 12, 20]


@pytest.mark.slow
def test_prompts_of_one_call_share_and_so_do_samples(engine, drafting):
    llm, params = engine(), ji.SamplingParams(seed=1, n=3, max_tokens=9, ignore_eos=True)
    prompts = [X[:22] + Y[:3], X[:22] + Z[:3]]
    completions = llm.generate(prompts, params)
    assert ids(completions) == [tokens for prompt in prompts for tokens in solo(drafting, prompt, params)]
    assert [each.num_cached_tokens for each in completions] == [0, 24, 24, 20, 24, 24]
    assert llm.stats().hit_rate == (4 * 24 + 20) / (6 * 25)


def test_an_abort_in_mid_prefill_leaves_only_what_was_computed(engine, drafting):
    llm = engine()
    first, second = (llm.add_request(X, greedy(6)) for _ in range(2))
    assert [llm.step() for _ in range(3)] == [[]] * 3  # chunks of 8, 4 and 8
    (aborted,) = llm.abort(first)
    assert (aborted.finish_reason, aborted.token_ids, llm.abort(first)) == ("abort", [], [])
    audit(llm)
    retried = drain(llm)[second, 0]
    assert (retried.num_cached_tokens, [retried.token_ids]) == (20, solo(drafting, X, greedy(6)))


@pytest.mark.slow
def test_the_least_recently_used_prefix_goes_first(engine, attention_only):
    llm = engine(attention_only, num_speculative_tokens=0)
    assert [hit(llm, attention_only, prompt, 1) for prompt in (X, Y, X, Z, X)] == [0, 0, 39, 0, 39]
    assert hit(llm, attention_only, Y, 1) == 12  # of 24 pages, X, Z and the copy of X's last left it three
    assert hit(llm, attention_only, X[:31] + Z[:2]) == 28


def test_equal_hashes_confuse_nothing(engine, drafting, monkeypatch):
    class Colliding(tuple):
        def __hash__(self):
            return 0

    key = prefix_cache.PrefixCache._key
    monkeypatch.setattr(prefix_cache.PrefixCache, "_key", lambda *arguments: Colliding(key(*arguments)))
    llm = engine()
    assert [hit(llm, drafting, prompt[:10]) for prompt in (X, Y, X)] == [0, 0, 9]


@pytest.mark.slow
def test_it_can_be_switched_off(engine, drafting):
    llm = engine(enable_prefix_caching=False)
    assert [hit(llm, drafting, X) for _ in range(2)] == [0, 0]
    assert all(use.free == use.total for use in llm.stats().pools.values())


@pytest.mark.parametrize("drafts", [0, 3])
def test_the_next_turn_hits_under_a_template_that_drops_thinking(engine, drafting, drafts, tmp_path):
    (save_tokenizer(tmp_path) / "chat_template.jinja").write_text(
        "{% for m in messages %}<|turn|>{{ m.role[0] }}:{{ m.content.split('</t>')[-1] }}{% endfor %}<|turn|>a:<t>"
    )
    llm = engine(num_speculative_tokens=drafts, tokenizer=tmp_path)
    messages = [{"role": "user", "content": "How are you today?"}]
    (first,) = llm.chat(messages, greedy(6))
    messages += [{"role": "assistant", "content": "hmm</t>Fine."}, {"role": "user", "content": "Good."}]
    (second,) = llm.chat(messages, greedy(6))
    assert second.num_cached_tokens == len(first.prompt_token_ids) - len("<t>") - bool(drafts)
    assert [second.token_ids] == solo(drafting, second.prompt_token_ids, greedy(6))


def test_a_continuation_hits_what_was_generated(engine, drafting):
    llm = engine()
    (first,) = llm.generate(X[:9], greedy(20))
    assert hit(llm, drafting, X[:9] + first.token_ids + Y[:3]) == 28


@pytest.mark.slow
def test_a_prompt_that_fails_does_not_spoil_the_prefix_that_it_shares(engine, attention_only):
    head = attention_only.embedding
    broken = attention_only.replace(
        embedding=head.at[0].set(np.nan), head=head, config=dataclasses.replace(attention_only.config, tied_head=False)
    )
    llm = engine(broken, num_speculative_tokens=0)
    failed, beside = llm.generate([[*X[:5], 0, *Y], X[:7]], greedy(6))
    assert failed.finish_reason == "error" and [beside.token_ids] == solo(attention_only, X[:7], greedy(6))
    request = llm.add_request([*Y[:5], 0, *X], greedy(6))
    llm.step()
    llm.abort(request)
    assert [hit(llm, attention_only, prompt[:7]) for prompt in (Y, X)] == [0, 6]


@pytest.mark.slow
def test_a_stop_string_in_mid_round_ends_the_counts_and_leaves_no_wrong_snapshot(engine, drafting):
    llm, params = engine(), ji.SamplingParams(temperature=5, seed=0, max_tokens=50, ignore_eos=True)
    (whole,) = engine().generate(X[:5], params)
    token = next(token for token in whole.token_ids[6:] if llm.tokenizer.decode([token]) not in whole.text[:6])
    (cut,) = llm.generate(X[:5], dataclasses.replace(params, stop=llm.tokenizer.decode([token])))
    by_id = dataclasses.replace(params, stop_token_ids=[token])
    expected = ji.generate(drafting, [X[:5]], [5], jax.random.key(0), sampling=by_id, num_speculative_tokens=3)
    assert cut.token_ids == expected.tokens[0, : expected.lengths[0]].tolist()
    stats = llm.stats()
    assert stats.drafted_by_position == expected.drafted_by_position[0].tolist()
    assert stats.accepted_by_position == expected.accepted_by_position[0].tolist() and cut.num_accepted > 0
    assert assert_snapshots_are_states(llm, drafting) == [4]


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_dcp_does_not_move_a_hybrids_hits(engine, drafting):
    llm = engine(mesh=ji.make_mesh(dcp=2, ep=2), num_pages=12)
    assert [hit(llm, drafting, X[:22] + other[:5], 1) for other in (Y, Z, Y[9:], Y[9:])] == [0, 12, 20, 26]
