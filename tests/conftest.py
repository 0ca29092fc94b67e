import contextlib
import functools
import gc
import os
import shutil
import threading
from pathlib import Path

import jax
import pytest

import jaxinfer as ji
from tests import tiny

pytest_plugins = ["tests.tiers"]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

MAX_MAPPINGS = 45_000  # Linux allows a process 65,530, and XLA crashes when its compiled programs have used them up

# Compiling is most of the suite's time. The command's test on real weights keeps the defaults.
jax.config.update("jax_num_cpu_devices", 8)
if jax.__version_info__ < (0, 11):  # the older code generator is twice as quick, and later releases lack it
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"
if jax.default_backend() == "cpu":
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True)
def room_for_programs():
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > MAX_MAPPINGS:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny checkpoint, by name. Copy it before changing it."""

    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        tiny.save_checkpoint(name, folder)
        return folder

    return build


@pytest.fixture(scope="session")
def with_mtp(checkpoint, tmp_path_factory):
    """Like `checkpoint`, with a random MTP head."""

    @functools.cache
    def build(name="qwen3_5_moe", **options):
        folder = shutil.copytree(checkpoint(name), tmp_path_factory.mktemp("mtp"), dirs_exist_ok=True)
        return tiny.add_mtp_head(folder, **options)

    return build


@pytest.fixture(scope="session")
def drafting(with_mtp):
    """The hybrid MoE with a head."""
    return ji.load(with_mtp(), dtype="float32")


@pytest.fixture(scope="session")
def hybrid(checkpoint):
    return ji.load(checkpoint("qwen3_5"), dtype="float32")


@pytest.fixture(scope="session")
def hybrid_reference(checkpoint):
    return tiny.Reference(checkpoint("qwen3_5"))


@pytest.fixture(scope="session")
def smollm():
    return downloaded(SMOLLM)


def downloaded(name):
    """The Hub id of a real checkpoint, once it is here."""
    import huggingface_hub

    try:
        huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"])
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded ({type(error).__name__})")
    return name


@pytest.fixture
def compilations():
    """A list that gains the program's name and the thread for each XLA compilation."""
    compiled = []

    def listen(event, duration, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            compiled.append((fun_name, threading.current_thread()))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield compiled
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def no_compilation(compilations):
    """A context in which any XLA compilation fails the test."""

    @contextlib.contextmanager
    def watch():
        compilations.clear()
        yield
        assert not compilations

    return watch
