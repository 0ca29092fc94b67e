import dataclasses
import random

import jax
import pytest
import tokenizers

import jaxinfer as ji
from jaxinfer.api.request_builder import RequestBuilder
from jaxinfer.engine.calls import Stream
from jaxinfer.engine.config import Counters
from jaxinfer.engine.plan import Produced
from jaxinfer.engine.request import OutputMode
from tests.engine.audit import greedy, ids, solo

HOT = ji.SamplingParams(temperature=4, seed=0, max_tokens=40, ignore_eos=True, logprobs=2)


@pytest.mark.slow
def test_the_pieces_add_up_to_the_completion(engine):
    llm, messages, params = engine(), [{"role": "user", "content": "Hi"}], dataclasses.replace(HOT, n=2)
    streamed = list(llm.stream(messages, params))
    for whole in llm.chat(messages, params):
        own = [piece for piece in streamed if piece.sample_index == whole.sample_index]
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + ["length"] and len(own) > 9
        assert "".join(piece.text for piece in own) == whole.text
        assert [token for piece in own for token in piece.token_ids] == whole.token_ids
        assert [list(top) for piece in own for top in piece.top_logprobs] == [list(top) for top in whole.top_logprobs]


def test_leaving_the_loop_aborts_and_generate_works_beside_a_stream(engine, drafting):
    llm = engine()
    for _ in llm.stream([5, 6], greedy(40)):
        assert llm.stats().num_running == 1
        break
    assert llm.stats().num_running == 0

    stream = llm.stream([5, 6], greedy(40))
    first = next(stream).token_ids
    assert ids(llm.generate([9], greedy(12))) == solo(drafting, [9], greedy(12))
    assert llm.step() == [] and not llm.has_unfinished_requests()
    assert [first + [token for piece in stream for token in piece.token_ids]] == solo(drafting, [5, 6], greedy(40))


def byte_level():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def byte_fallback():
    """Like Llama 2's: it drops a leading space, and spells rare characters in bytes."""
    symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcxy"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, [], byte_fallback=True))
    backend.normalizer, steps = tokenizers.normalizers.Replace(" ", "▁"), tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    return backend


class Dictation:
    """Stands in for the engine: it hands a request the given tokens, a few at a time."""

    num_failures = 0

    def __init__(self, tokens, rng):
        self.tokens, self.rng = tokens, rng

    def submit(self, samples):
        (self.sample,) = samples

    def advance(self, call_id, read, since, waits):
        count = self.rng.randint(1, 5)
        new, self.tokens = self.tokens[:count], self.tokens[count:]
        self.sample.extend(Produced(new, [0.0] * len(new), [], None if self.tokens else "length", []), Counters())
        return [read(self.sample)]

    def abandon(self, samples):
        pass


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
@pytest.mark.parametrize(
    ("written", "stop", "shown", "consumed"),
    [
        (" a 日本語  🙂é b", (), " a 日本語  🙂é b", " a 日本語  🙂é b"),
        ("ab ab🙂 ab🙂c xy", ["ab🙂c", "xy"], "ab ab🙂 ", "ab ab🙂 ab🙂c"),
        ("aaab x", "aab", "a", "aaab"),
        ("a<|t|>b", ["|", ">b"], "ab", "a<|t|>b"),
        ("x ab", "abc", "x ab", "x ab"),
        ("<|t|>ab<|t|>xy c", "b<|t|>x", "a", "<|t|>ab<|t|>x"),
        ("a<|t|> b<|t|><|t|> c", "never", "a b c", "a<|t|> b<|t|><|t|> c"),
    ],
)
def test_no_half_character_and_no_part_of_a_stop_string_is_shown(drafting, make, written, stop, shown, consumed):
    backend = make()
    backend.add_special_tokens(["<|t|>"])
    tokenizer = ji.Tokenizer(backend, {}, None)
    builder = RequestBuilder(dataclasses.replace(drafting.config, vocab_size=300), tokenizer, 99, 0)
    for seed in range(20):
        samples = builder.samples(builder.prompts("x"), ji.SamplingParams(stop=stop), 0, OutputMode.STREAM)
        streamed = list(Stream(Dictation(tokenizer.encode(written), random.Random(seed)), samples))
        assert "".join(piece.text for piece in streamed) == shown
        assert [token for piece in streamed for token in piece.token_ids] == tokenizer.encode(consumed)
        assert streamed[-1].finish_reason == ("length" if consumed == written else "stop")


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_chats_streams_stops_and_scores_on_a_mesh_with_drafts(engine):
    alone, llm = engine(), engine(mesh=ji.make_mesh(dcp=2, ep=2), num_pages=12)
    messages = [{"role": "user", "content": "</s>"}, {"role": "assistant", "content": "So"}]
    options = {"chat_template_kwargs": {"continue_final_message": True}}
    params = dataclasses.replace(HOT, max_tokens=30, logprobs=None)
    (whole,) = alone.chat(messages, params, **options)
    stop = whole.text[8:11]
    for _ in range(2):  # the second from the prefix cache
        pieces = list(llm.stream(messages, dataclasses.replace(params, stop=stop), **options))
        assert ("".join(piece.text for piece in pieces), pieces[-1].stop_reason) == (whole.text[:8], stop)
    assert pieces[-1].num_cached_tokens > 0
    here, there = (each.loglikelihood([messages[:1], "a "], ["So", "b"]) for each in (alone, llm))
    assert [each.total for each in there] == pytest.approx([each.total for each in here], abs=1e-4)
