"""A model for lm-evaluation-harness. Importing this package registers it under the name "jaxinfer"."""

import importlib.util

if importlib.util.find_spec("lm_eval") is None:
    raise ImportError('Evaluation needs lm-eval. Install it with: pip install "jaxinfer[eval]"')

import lm_eval.models  # noqa: F401 (lm-eval would register its own models only if it knew of no others)

from jaxinfer.evaluation.model import JaxinferLM

__all__ = ["JaxinferLM"]
