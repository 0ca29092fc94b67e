import jax
import pytest

import jaxinfer as ji


@pytest.fixture(autouse=True)
def eight_devices():
    if jax.device_count() < 8:
        pytest.skip("needs 8 devices; JAX_PLATFORMS=cpu gives virtual ones")


@pytest.fixture(scope="session")
def moe(checkpoint):
    """The hybrid MoE on one device, which tests/test_families.py checks against transformers."""
    return ji.load(checkpoint("qwen3_5_moe"), dtype="float32")


@pytest.fixture(scope="session")
def sharded(checkpoint):
    return lambda name="qwen3_5_moe", **sizes: ji.load(checkpoint(name), dtype="float32", mesh=ji.make_mesh(**sizes))
