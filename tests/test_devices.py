"""GPUs that are not as we would assume, played by stand-ins."""

import types
import warnings
from pathlib import Path

import jax
import pytest

import jaxinfer as ji
from jaxinfer.core import devices
from jaxinfer.decoding import kernel_selection
from jaxinfer.engine import sizing
from tests.doc_examples import read
from tests.tiny import CONFIGS

GB = 10**9
SHAPES = {"head_dim": 64, "hidden_size": 128, "intermediate_size": 128}


def gpu(stats=None, capability="9.0"):
    return types.SimpleNamespace(
        platform="gpu", device_kind="Card", compute_capability=capability, memory_stats=lambda: stats
    )


@pytest.mark.parametrize(
    ("stats", "unclaimed", "free"),
    [
        (None, 70 * GB, 70 * GB),  # XLA_PYTHON_CLIENT_ALLOCATOR=platform
        ({"bytes_limit": 60 * GB, "pool_bytes": 60 * GB, "bytes_in_use": 10 * GB}, 19 * GB, 50 * GB),
        ({"bytes_limit": 80 * GB, "pool_bytes": 60 * GB, "bytes_in_use": 10 * GB}, 5 * GB, 55 * GB),  # it may grow
        ({"bytes_limit": 60 * GB, "pool_bytes": 2 * GB, "bytes_in_use": GB}, 20 * GB, 21 * GB),  # not preallocated
        ({"bytes_limit": 60 * GB, "bytes_in_use": 10 * GB}, None, 50 * GB),
        (None, None, None),
    ],
)
def test_free_memory_leaves_out_what_other_processes_hold(monkeypatch, stats, unclaimed, free):
    monkeypatch.setattr("jaxinfer.core.cuda_driver.unclaimed_bytes", lambda device: unclaimed)
    assert devices.free_memory([gpu(stats)]) == free


def test_a_device_that_does_not_tell_its_memory_gets_a_warning(hybrid, monkeypatch):
    monkeypatch.setattr(sizing, "free_memory", lambda devices: None)
    with pytest.warns(UserWarning, match=r"room for only [\d,]+ tokens\. Pass num_pages"):
        ji.LLM(hybrid)
    with warnings.catch_warnings(action="error"):
        ji.LLM(hybrid, num_pages=8)


def test_advice_names_the_memory_setting_that_jax_has_not_deprecated():
    with pytest.raises(ValueError, match="XLA_CLIENT_MEM_FRACTION"):
        devices.check_fits("It", 2 * GB, [gpu({"bytes_limit": GB, "bytes_in_use": 0})], "")
    assert "XLA_CLIENT_MEM_FRACTION" in str(ji.plan_placement("Qwen3.5-4B"))


def test_the_readme_names_the_python_that_the_kernels_need():
    assert all("3.12" in paragraph for paragraph in read("README.md").split("\n\n") if ".[cuda]" in paragraph)


@pytest.mark.parametrize(
    ("version", "dtype", "options", "remedy"),
    [
        ((0, 10, 2), "bfloat16", {}, r"JAX 0\.11\.2 or later.*Python 3\.12"),
        ((0, 11, 2), "float32", {}, "dtype='bfloat16'"),
        ((0, 11, 2), "bfloat16", {"page_size": 16}, "multiple of 64"),
    ],
)
@pytest.mark.parametrize("capability", ["9.0", "8.6"])
def test_a_gpu_without_its_kernels_gets_one_warning(monkeypatch, capability, version, dtype, options, remedy):
    model, card = ji.random_model(CONFIGS["llama"] | SHAPES, dtype=dtype), gpu(capability=capability)
    monkeypatch.setattr(kernel_selection, "model_devices", lambda model: [card])
    monkeypatch.setattr(jax, "__version_info__", version)
    with warnings.catch_warnings(action="error"):
        ji.select_kernels(model, kernels="plain", **options)
    with pytest.warns(UserWarning, match=remedy) as caught:
        ji.LLM(model, **options)
        ji.select_kernels(model, **options)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("capability", "version"), [("7.5", (0, 10, 2)), ("8.0", (0, 11, 2)), ("9.0", (0, 11, 2))])
def test_a_gpu_that_runs_all_the_kernels_it_can_gets_none(monkeypatch, capability, version):
    model = ji.random_model(CONFIGS["llama"], dtype="bfloat16")  # its heads suit no kernel
    monkeypatch.setattr(kernel_selection, "model_devices", lambda model: [gpu(capability=capability)])
    monkeypatch.setattr(jax, "__version_info__", version)
    assert ji.select_kernels(model)["paged_attention"].backend == "plain"


@pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="needs an NVIDIA GPU")
def test_the_driver_tells_what_is_left_of_a_real_card():
    from jaxinfer.core.cuda_driver import unclaimed_bytes

    assert 0 < unclaimed_bytes(jax.devices()[0]) < 2**40 and devices.free_memory(jax.devices()[:1]) > 0
