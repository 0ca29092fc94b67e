"""Each limit is stated in the docs, and input far past it gets a short ValueError in bounded memory."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from jaxinfer.core import limits
from tests.doc_examples import ROOT, read
from tests.past_limits import OTHERS, TRIES
from tests.tiny_tokenizer import save_tokenizer

LIMITS = {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}


@pytest.fixture(scope="module")
def outcomes(checkpoint, tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("only Linux caps a process's memory")
    folder = save_tokenizer(shutil.copytree(checkpoint("llama"), tmp_path_factory.mktemp("limits") / "model"))
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XDG_CACHE_HOME": str(folder.parent), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "tests.past_limits", folder]
    lines = subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()
    return {outcome["name"]: outcome for outcome in map(json.loads, lines)}


def test_every_limit_is_stated_and_tried():
    of_the_server = {name for name in LIMITS if name.startswith(("MAX_SERVED", "MAX_BODY"))}  # tests/serve tries these
    assert TRIES.keys() == LIMITS.keys() - of_the_server
    assert [name for name, value in LIMITS.items() if f"| {value:,} " not in read("docs/reference/limits.md")] == []


@pytest.mark.parametrize("name", [*(f"{limit}: {name}" for limit in TRIES for name in TRIES[limit]), *OTHERS])
def test_far_past_a_limit(outcomes, name):
    kind, message = outcomes[name]["kind"], outcomes[name]["message"]
    assert kind == "ValueError" and len(message) < 600, message
    assert name in OTHERS or "the limit" in message
