from unittest import mock

import pytest

import jaxinfer as ji
from jaxinfer.engine.config import EngineConfig
from tests.engine.audit import SIZES
from tests.tiny_tokenizer import save_tokenizer


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return ji.load_tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="session")
def engine(drafting, tokenizer):
    """A new LLM on the hybrid MoE, with three drafts from its head. Those of equal sizes share their programs."""

    def build(model=drafting, mixes=False, **options):
        with mock.patch.object(EngineConfig, "mixes", mixes):  # as an accelerator does
            llm = ji.LLM(model, **{"tokenizer": tokenizer, "num_speculative_tokens": 3} | SIZES | options)
        llm.warm_up([options.get("max_num_seqs", SIZES["max_num_seqs"])])
        return llm

    return build


@pytest.fixture(scope="session")
def attention_only(checkpoint):
    return ji.load(checkpoint("llama"), dtype="float32")
