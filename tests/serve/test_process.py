"""The command, as a process on loopback."""

import contextlib
import json
import signal
import socket
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
import pytest

import jaxinfer as ji
from tests.research.adapters import trained
from tests.serve.clients import KEY, client_of, events, send, serving, start, url_of
from tests.tiny_tokenizer import save_tokenizer

pytestmark = pytest.mark.slow
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_smollm_answers_openais_client_and_lm_eval_and_finishes_on_sigterm(smollm, monkeypatch):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    from jaxinfer.evaluation import JaxinferLM

    class Capital(pydantic.BaseModel):
        city: Literal["Rome", "Paris"]

    sizes = ["--max-model-len", 256, "--max-num-seqs", 1, "--max-num-batched-tokens", 64, "--dtype", "float32"]
    with serving(smollm, *sizes) as process, client_of(url := url_of(process)) as client:
        asked = {"model": smollm, "messages": QUESTION}
        answer = client.chat.completions.create(**asked).choices[0].message.content
        pieces = [each.choices[0].delta.content or "" for each in client.chat.completions.create(**asked, stream=True)]
        assert answer == "".join(pieces) == "The capital of France is Paris."
        assert client.chat.completions.parse(**asked, response_format=Capital).choices[0].message.parsed.city == "Paris"

        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        remote = LocalCompletionsAPI(f"{url}/v1/completions", "huggingface", model=smollm, batch_size=2, max_length=256)
        pairs = [("The capital of France is", " Paris"), ("Two and two make", " five, they say."), ("A", " é 中")]
        requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
        expected = JaxinferLM(smollm, dtype="float32", max_length=64).loglikelihood(requests)
        np.testing.assert_allclose(remote.loglikelihood(requests), expected, atol=1e-3)

        body = {"prompt": "One,", "max_tokens": 60, "ignore_eos": True, "stream": True, "logprobs": None}
        with contextlib.closing(
            start(url, "/v1/completions", body | {"stream_options": {"include_usage": True}})
        ) as line:
            response = line.getresponse()
            process.send_signal(signal.SIGTERM)
            assert events(response.read().decode())[-1]["usage"]["completion_tokens"] == 60
        assert process.wait(60) == 0 and "France" not in process.stderr.read()


@pytest.mark.parametrize("ending", ["SIGTERM", "the follower is interrupted", "the leader dies"])
def test_two_processes_serve_the_tokens_of_one_and_end_together(with_mtp, drafting, tmp_path, ending):
    ji.save_adapter(trained(drafting), tmp_path / "adapter")
    options = [with_mtp(), "--tokenizer", save_tokenizer(tmp_path), "--dtype", "float32", "--no-warm-up"]
    options += ["--ep", 2, "--dcp", 2, "--virtual-devices", "--coordinator", free_address(), "--num-processes", 2]
    options += ["--max-model-len", 64, "--max-num-seqs", 2, "--page-size", 4, "--num-speculative-tokens", 2]
    options += ["--adapter", f"tuned={tmp_path / 'adapter'}"]
    with serving(*options, "--process-id", 0) as leader, serving(*options, "--process-id", 1) as follower:
        url = url_of(leader)
        if ending == "SIGTERM":
            alone = ji.LLM(drafting, tokenizer=tmp_path, max_model_len=64, max_num_seqs=2)
            settings = {"seed": 1, "temperature": 1, "max_tokens": 12, "structured_outputs": {"regex": "[a-z]{12,20}"}}
            prompts = ["The same start, and one end", "The same start, and another"]
            expected = alone.generate(prompts, ji.SamplingParams(**settings), adapter=tmp_path / "adapter")
            for _ in range(2):
                answer = json.loads(send(url, "/v1/completions", {"model": "tuned", "prompt": prompts} | settings)[1])
                assert [each["text"] for each in answer["choices"]] == [each.text for each in expected]
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] > 40
            leader.terminate()
            assert (leader.wait(90), follower.wait(90)) == (0, 0)
        else:
            dead, other = (follower, leader) if "follower" in ending else (leader, follower)
            dead.send_signal(signal.SIGINT if "interrupted" in ending else signal.SIGKILL)
            assert other.wait(120) != 0


def test_hosts_with_different_weights_refuse_to_start(checkpoint, tmp_path):
    ji.save(jax.tree.map(jnp.negative, ji.load(checkpoint("llama"))), tmp_path)
    options = ["--tp", 2, "--virtual-devices", "--coordinator", free_address(), "--num-processes", 2, "--process-id"]
    with serving(checkpoint("llama"), *options, 0) as leader, serving(tmp_path, *options, 1) as follower:
        assert (leader.wait(120) != 0, follower.wait(120) != 0) == (True, True)
        assert "different weights" in leader.stderr.read() + follower.stderr.read()
