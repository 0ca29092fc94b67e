import pytest

import jaxinfer as ji
from tests import tiny
from tests.research.adapters import trained
from tests.serve.clients import KEY, client_of
from tests.text.tool_families import tokenizer_of


@pytest.fixture(scope="session")
def model():
    config = {"vocab_size": tokenizer_of("hermes").vocab_size, "max_position_embeddings": 1024}
    return ji.random_model(tiny.CONFIGS["llama"] | config, dtype="float32")


@pytest.fixture(scope="session")
def llm(model):
    return ji.LLM(model, tokenizer=tokenizer_of("hermes"), max_model_len=1024, max_num_seqs=4, page_size=16)


@pytest.fixture(scope="session")
def adapter(model):
    return trained(model)


@pytest.fixture(scope="session")
def server(llm, adapter):
    llm.warm_up([4])
    options = {"served_model_name": "org/tiny", "adapters": {"tuned": adapter}, "warm_up": False}
    with ji.serve.Server(llm, port=0, api_key=KEY, **options) as running:
        yield running


@pytest.fixture
def client(server):
    with client_of(server.url) as client:
        yield client
