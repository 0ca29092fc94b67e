"""`LLM` on a real checkpoint and a Hopper GPU. JAXINFER_CHECKPOINT names the folder of any chat model.

Random weights have no outliers and no attention sinks, so only trained ones show what the kernels' rounding does.
"""

import os
from pathlib import Path

import numpy as np
import pytest

import jaxinfer as ji
from tests.kernels.backends import BACKENDS

FOLDER = os.environ.get("JAXINFER_CHECKPOINT")
LICENCE = (Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8")
DOCUMENT = LICENCE + " ".join(LICENCE.split()[1200::-1])  # then words that no model has learnt by heart

pytestmark = [
    pytest.mark.skipif(not FOLDER, reason="set JAXINFER_CHECKPOINT to the folder of a chat model"),
    pytest.mark.parametrize("backend", BACKENDS[2:]),
]


@pytest.fixture(scope="module", params=["auto", "portable"])
def llm(request):
    sizes = {"max_model_len": 6144, "max_num_seqs": 2, "max_num_batched_tokens": 1024}
    with ji.LLM(FOLDER, dtype="bfloat16", num_speculative_tokens=3, kernels=request.param, **sizes) as llm:
        yield llm


def their_logprobs(tokens, dtype):
    """Of each token but the first."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER, dtype=getattr(torch, dtype))
    ids = torch.tensor([tokens], device="cuda" if torch.cuda.is_available() else "cpu")
    with torch.no_grad():
        logits = model.to(ids.device)(ids).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].cpu().numpy()


def test_chat_answers_through_the_kernels(llm, backend):
    assert {llm.kernels[op].backend for op in ("paged_attention", "projection")} in ({backend}, {"portable"})
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (answer,) = llm.chat(question, ji.SamplingParams(temperature=0, max_tokens=400))
    print(answer)
    assert "Paris" in answer.text


def test_a_single_token_is_no_further_from_float32_than_transformers_bfloat16(backend):
    """With no drafts, and one row, its products have a kernel of their own."""
    with ji.LLM(FOLDER, dtype="bfloat16", max_model_len=1024, max_num_seqs=1) as llm:
        params = ji.SamplingParams(temperature=1, seed=0, max_tokens=512, ignore_eos=True)
        (answer,) = llm.chat([{"role": "user", "content": "Tell me a long story."}], params)
    tokens = answer.prompt_token_ids + answer.token_ids
    exact, theirs = (their_logprobs(tokens, dtype)[-512:] for dtype in ("float32", "bfloat16"))
    errors = np.abs(np.stack([answer.logprobs, theirs]) - exact).mean(axis=1)
    print(f"one token at a time: mean error {errors} (ours, theirs)")
    assert errors[0] <= errors[1]


def test_log_probabilities_are_no_further_from_float32_than_transformers_bfloat16(llm, backend):
    messages = [{"role": "user", "content": f"{DOCUMENT}\n\nRepeat the first section of that licence."}]
    params = ji.SamplingParams(temperature=0.7, seed=0, max_tokens=512, ignore_eos=True)
    prompt = llm.tokenizer.encode_chat(messages)
    (scored,) = llm.loglikelihood(prompt[:1], prompt[1:])
    (answer,) = llm.chat(messages, params)
    assert len(prompt) > 2000 and answer.num_cached_tokens > len(prompt) // 2 and answer.num_accepted > 0

    exact, theirs = (their_logprobs(prompt + answer.token_ids, dtype) for dtype in ("float32", "bfloat16"))
    errors = np.abs(np.stack([scored.logprobs + answer.logprobs, theirs]) - exact)
    for part, error in zip(("prompt", "answer"), np.split(errors, [len(prompt) - 1], axis=1), strict=True):
        print(f"{part}, {error.shape[1]} tokens: mean error {error.mean(1)}, largest {error.max(1)} (ours, theirs)")
        assert error[0].mean() <= error[1].mean()
