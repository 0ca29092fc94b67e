"""Times lm-eval's `hf` model and jaxinfer's on four small tasks, on the CPU in float32, and compares their answers.

    python examples/evaluation_speed.py [MODEL] 2>/dev/null

It needs the `eval` extra, torch, transformers and accelerate. The tasks have the shapes of well-known ones, and their
text is from Python's language reference, which comes with Python. Loading the models is not timed.
"""

import os
import random
import sys
import time
from pydoc_data.topics import topics

import datasets
import jax
import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from jaxinfer.evaluation import JaxinferLM

WINDOW, HF_BATCH = 512, 8
WORDS = " ".join(topics[name] for name in ("objects", "execmodel", "exceptions", "types")).split()
LETTERS = "{{start}} ...\n{% for each in ends %}{{'ABCD'[loop.index0]}}. {{each}}\n{% endfor %}Answer:"
CHOICE = {"output_type": "multiple_choice", "doc_to_target": "label"}
SAME_SHOTS = {"num_fewshot": 5, "fewshot_config": {"sampler": "first_n"}}
ANSWER = {"output_type": "generate_until", "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 24}}
ROLLING = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "start"}
# The number of documents, the words in the start of each, and the task.
TASKS = {
    "five shots and a letter, as MMLU": (
        16,
        20,
        CHOICE | SAME_SHOTS | {"doc_to_text": LETTERS, "doc_to_choice": [*"ABCD"]},
    ),
    "random shots and a phrase, as ARC": (
        6,
        20,
        CHOICE | {"num_fewshot": 3, "doc_to_text": "start", "doc_to_choice": "ends"},
    ),
    "generation after random shots": (
        8,
        20,
        ANSWER | {"num_fewshot": 3, "doc_to_text": "start", "doc_to_target": "{{ends[label]}}"},
    ),
    "perplexity": (1, 600, ROLLING),
}


def documents(count, length, rng):
    """Passages, each with its next six words among three other phrases."""
    for _ in range(count):
        places, label = rng.sample(range(length, len(WORDS) - 6), 4), rng.randrange(4)
        start = " ".join(WORDS[places[label] - length : places[label]])
        yield {"start": start, "ends": [" ".join(WORDS[place : place + 6]) for place in places], "label": label}


def timed(lm, count, length, config):
    """The seconds, and every value that the model returned."""
    rng = random.Random(0)
    data = {
        name: datasets.Dataset.from_list([*documents(size, length, rng)])
        for name, size in (("test", count), ("train", 50))
    }
    config = config | {
        "task": "task",
        "test_split": "test",
        "fewshot_split": "train",
        "custom_dataset": lambda **_: data,
    }
    tasks = TaskManager(include_defaults=False).load([config])
    tasks["tasks"]["task"].set_fewshot_seed(0)
    start = time.perf_counter()
    samples = lm_eval.evaluate(lm, tasks, bootstrap_iters=0)["samples"]["task"]
    answers = [answer for sample in samples for (answer,) in sample["resps"]]
    return time.perf_counter() - start, [each[0] if isinstance(each, tuple) else each for each in answers]


def agreement(ours, theirs):
    if isinstance(ours[0], str):
        return f"{sum(map(str.__eq__, ours, theirs))} of {len(ours)} texts equal"
    return f"within {max(abs(a - b) for a, b in zip(ours, theirs, strict=True)):.0e}"


def report(label, reference, *seconds, values=""):
    times = " | ".join(f"{each:.1f} s ({reference / each:.1f}x)" for each in seconds)
    print(f"| {label} | {reference:.1f} s | {times} | {values} |", flush=True)


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    jax.config.update("jax_platforms", "cpu")
    ours = JaxinferLM(name, dtype="float32", max_length=WINDOW)
    theirs = HFLM(name, dtype="float32", max_length=WINDOW, device="cpu", batch_size=HF_BATCH)
    print(f"{name} on {os.cpu_count()} cores")
    print("| Task | hf | jaxinfer, compiling | jaxinfer, again | Values |\n|---|---|---|---|---|")
    rows = []
    for label, task in TASKS.items():
        reference, expected = timed(theirs, *task)
        rows.append([reference])
        for _ in range(2):
            ours.llm.update_weights(ours.llm.model)  # empties the prefix cache, so that no run helps the next
            seconds, answers = timed(ours, *task)
            rows[-1].append(seconds)
        report(label, *rows[-1], values=agreement(answers, expected))
    report("all", *map(sum, zip(*rows, strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
