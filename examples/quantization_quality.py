"""Prints what each scheme costs a model: its perplexity, and its KL divergence from float32, on 4,096 tokens of text.

    python examples/quantization_quality.py HuggingFaceTB/SmolLM2-135M-Instruct [GGUF files of the same model]

The text is from Python's language reference, which comes with Python.
"""

import sys
from pydoc_data.topics import topics

import jax
import numpy as np

import jaxinfer as ji

ROWS, LENGTH = 8, 512
TOPICS = ("objects", "execmodel", "exceptions", "naming", "import", "types")


def whole_rows(model, tokens):
    return np.concatenate([jax.nn.log_softmax(ji.forward(model, row[None])[:, :-1]) for row in tokens])


def through_an_fp8_cache(model, tokens):
    cache, steps = ji.init_cache(model, num_seqs=ROWS, max_model_len=LENGTH, kv_cache_dtype="fp8"), []
    step = jax.jit(ji.decode_step, donate_argnums=1)
    for column in tokens.T[:-1]:
        cache, output = step(model, cache, column)
        steps.append(np.asarray(jax.nn.log_softmax(output.logits)))
    return np.stack(steps, axis=1)


def main(name, *files):
    text = "\n\n".join(" ".join(paragraph.split()) for topic in TOPICS for paragraph in topics[topic].split("\n\n"))
    tokens = np.reshape(ji.load_tokenizer(name).encode(text)[: ROWS * LENGTH], (ROWS, LENGTH))
    model = ji.load(name, dtype="float32")
    exact = whole_rows(model, tokens)
    wide_bytes = 2 * sum(leaf.size for leaf in jax.tree.leaves(model.layers))

    def report(label, model, logprobs):
        perplexity = np.exp(-np.take_along_axis(logprobs, tokens[:, 1:, None], axis=2).mean())
        divergence = np.mean([(np.exp(p) * (p - q)).sum(axis=1) for p, q in zip(exact, logprobs, strict=True)])
        share = sum(leaf.nbytes for leaf in jax.tree.leaves(model.layers)) / wide_bytes
        print(f"{label}: perplexity {perplexity:.3f}, KL {divergence:.4f}, {share:.3f} of bfloat16's bytes", flush=True)

    report("float32", model, exact)
    for kind in ("int8", "fp8", "int4"):
        report(kind, quantized := ji.quantize(model, kind), whole_rows(quantized, tokens))
    for file in files:
        report(file, quantized := ji.load(file, dtype="float32"), whole_rows(quantized, tokens))
    report("FP8 cache", model, through_an_fp8_cache(model, tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
