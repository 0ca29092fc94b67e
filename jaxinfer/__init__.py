"""LLM inference as a pure JAX function. The names below are the public API; the submodules are private.

`jaxinfer.serve`, `jaxinfer.training` and `jaxinfer.viz` are public too, and are imported at their first use.
`jaxinfer.evaluation` is public as well, and needs an import of its own.

Start with `LLM`, which takes text and batches requests, or with `load` and `generate`, which work under `jax.jit`.
"""

import importlib
from types import ModuleType

from jaxinfer.api.async_llm import AsyncLLM
from jaxinfer.api.generate import Generation, generate, generation_step, start_generation
from jaxinfer.api.llm import LLM
from jaxinfer.api.placement import Placement, plan_placement
from jaxinfer.api.rollouts import Rollouts, stack_completions
from jaxinfer.api.sampling import pack_sampling
from jaxinfer.api.steps import decode_step, prefill
from jaxinfer.cache.groups import Cache, release_sequences
from jaxinfer.cache.invariants import check_cache
from jaxinfer.cache.planner import BlockPlan, plan_blocks
from jaxinfer.checkpoint.adapters import init_lora, load_adapter, save_adapter
from jaxinfer.checkpoint.loader import load
from jaxinfer.checkpoint.random_weights import random_model
from jaxinfer.checkpoint.saver import save
from jaxinfer.checkpoint.tokenizer import load_tokenizer
from jaxinfer.core.errors import CheckpointError, EngineClosed, RequestError
from jaxinfer.core.status import Status
from jaxinfer.decoding.cache_setup import init_cache
from jaxinfer.decoding.kernel_selection import select_kernels
from jaxinfer.decoding.outputs import GenerateOutput, StepOutput
from jaxinfer.engine.results import Completion, Likelihood, Stats
from jaxinfer.models.conversion import quantize, reshard
from jaxinfer.models.decoder import Model
from jaxinfer.models.inspection import attention_probs, expert_choices, hidden_states
from jaxinfer.models.lora import Adapter, merge_adapter, with_adapter
from jaxinfer.models.named_weights import replace_weights, state_dict
from jaxinfer.models.scoring import forward, token_logprobs
from jaxinfer.parallel.experts import Dispatched, combine, dispatch
from jaxinfer.parallel.mesh import make_mesh
from jaxinfer.sampling.packing import PackedSampling
from jaxinfer.sampling.params import SamplingParams
from jaxinfer.sampling.processors import LogitsProcessor
from jaxinfer.speculation.drafter import DraftContext, Drafter
from jaxinfer.text.tokenizer import Tokenizer

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "Adapter",
    "AsyncLLM",
    "BlockPlan",
    "Cache",
    "CheckpointError",
    "Completion",
    "Dispatched",
    "DraftContext",
    "Drafter",
    "EngineClosed",
    "GenerateOutput",
    "Generation",
    "Likelihood",
    "LogitsProcessor",
    "Model",
    "PackedSampling",
    "Placement",
    "RequestError",
    "Rollouts",
    "SamplingParams",
    "Stats",
    "Status",
    "StepOutput",
    "Tokenizer",
    "attention_probs",
    "check_cache",
    "combine",
    "decode_step",
    "dispatch",
    "expert_choices",
    "forward",
    "generate",
    "generation_step",
    "hidden_states",
    "init_cache",
    "init_lora",
    "load",
    "load_adapter",
    "load_tokenizer",
    "make_mesh",
    "merge_adapter",
    "pack_sampling",
    "plan_blocks",
    "plan_placement",
    "prefill",
    "quantize",
    "random_model",
    "release_sequences",
    "replace_weights",
    "reshard",
    "save",
    "save_adapter",
    "select_kernels",
    "stack_completions",
    "start_generation",
    "state_dict",
    "token_logprobs",
    "with_adapter",
]
_SUBMODULES = ("serve", "training", "viz")


def __getattr__(name: str) -> ModuleType:
    if name not in _SUBMODULES:
        raise AttributeError(f"module 'jaxinfer' has no attribute {name!r}")
    try:
        return importlib.import_module(f"jaxinfer.{name}")
    except ImportError as error:  # `help` and `hasattr` expect an AttributeError
        raise AttributeError(str(error)) from error


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES, "__version__"]
