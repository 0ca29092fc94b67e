"""Trains an MTP head for a small chat model on its own answers, then measures drafting on prompts that it never saw.

python examples/train_head.py head/        (a folder that has a head already is only measured)
"""

import argparse
import time
from pathlib import Path

from head_prompts import EDITING, HELD_OUT, training_prompts

import jaxinfer as ji
from jaxinfer import training

GREEDY = ji.SamplingParams(temperature=0, max_tokens=128)


def as_chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def compare(model: ji.Model, tokenizer: ji.Tokenizer, prompts: list[str], drafter: str, counts: list[int]) -> None:
    """One prompt at a time. The engines take turns, so that a busy machine slows them alike."""
    options = {"tokenizer": tokenizer, "drafter": drafter, "max_num_seqs": 1, "max_model_len": 512}
    llms = {count: ji.LLM(model, num_speculative_tokens=count, **options) for count in [0, *counts]}
    seconds, same = dict.fromkeys(llms, 0.0), dict.fromkeys(llms, 0)
    for prompt in prompts:
        answers = {}
        for count, llm in llms.items():
            llm.chat(as_chat(prompt), ji.SamplingParams(max_tokens=1))  # compiles, and caches the prompt
            start = time.perf_counter()
            answers[count] = llm.chat(as_chat(prompt), GREEDY)[0].token_ids
            seconds[count] += time.perf_counter() - start
            same[count] += answers[count] == answers[0]
    print(f"The last answer: {tokenizer.decode(answers[0])!r}")
    for count, llm in llms.items():
        stats = llm.stats()
        shares = [
            f"{a / max(d, 1):.0%}" for a, d in zip(stats.accepted_by_position, stats.drafted_by_position, strict=True)
        ]
        print(
            f"K={count}: {(stats.num_generated_tokens - len(prompts)) / seconds[count]:.1f} tokens/s, "
            f"{seconds[0] / seconds[count]:.2f} times plain, accepted by position {shares}, "
            f"{same[count]} of {len(prompts)} answers as plain"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=780)
    arguments = parser.parse_args()
    model, tokenizer = ji.load(arguments.model), ji.load_tokenizer(arguments.model)

    if not (arguments.folder / "mtp.safetensors").exists():
        start = time.perf_counter()
        prompts = [tokenizer.encode_chat(as_chat(prompt)) for prompt in training_prompts(arguments.prompts)]
        training.save_head(training.train_head(model, prompts=prompts, tokenizer=tokenizer), arguments.folder)
        print(f"Generated and trained in {(time.perf_counter() - start) / 60:.1f} minutes")

    print("The head, on held-out prompts")
    compare(model, tokenizer, HELD_OUT, str(arguments.folder), [1, 3])
    print("N-gram lookup, on a text to edit")
    compare(model, tokenizer, [EDITING] * 3, "ngram", [3, 7])


if __name__ == "__main__":
    main()
