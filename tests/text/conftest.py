import functools

import pytest

import jaxinfer as ji
from tests.text.designs import save_design


@pytest.fixture(scope="session")
def design_folder(tmp_path_factory):
    return functools.cache(lambda name: save_design(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def design(design_folder):
    return functools.cache(lambda name: ji.load_tokenizer(design_folder(name)))
