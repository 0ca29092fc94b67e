"""What every op's selector shares: the names of the back ends, and the rule that picks one.

An op's candidates are its Hopper kernel, then its portable kernel if it has one, and then plain JAX.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Backend = Literal["plain", "mosaic_gpu", "interpret", "portable", "portable_interpret", "mosaic_tpu", "tpu_interpret"]

GPU_BACKENDS = ("mosaic_gpu", "portable")
TPU_REQUESTS = ("tpu", "tpu_interpret")
REQUESTS = ("auto", "plain", "pallas", "portable", "interpret", *TPU_REQUESTS)
MOSAIC_GPU_MIN_JAX = (0, 11, 2)


@dataclasses.dataclass(frozen=True)
class Choice:
    """The back end that runs an op, and why."""

    op: str
    backend: Backend
    reason: str

    def __str__(self) -> str:
        return f"{self.op}: {self.backend} ({self.reason})"


class Portable(NamedTuple):
    """A kernel for any NVIDIA GPU from the A100 on. It may be the Hopper kernel itself."""

    backend: Backend = "mosaic_gpu"  # or "portable", if it is another
    obstacle: str | None = None  # why it cannot take shapes that the Hopper kernel takes


def choose(op: str, request: str, device: Any, shape_obstacle: str | None, portable: Portable | None = None) -> Choice:
    """Resolves `request` for one op. `shape_obstacle` says why its kernels cannot take the shapes, if so."""
    if request not in REQUESTS:
        raise ValueError(f"kernels={request!r:.80} is not one of {', '.join(REQUESTS)}.")
    if request == "plain":
        return Choice(op, "plain", "asked for")
    if request in TPU_REQUESTS:
        return Choice(op, "plain", "it has no TPU kernel")
    if request == "portable" and not portable:
        return Choice(op, "plain", "it has no portable kernel")
    obstacle = setup_obstacle() or shape_obstacle
    if request == "interpret":
        choice = Choice(op, "interpret", "asked for")
    elif portable and (request == "portable" or _device_obstacle(device)):
        obstacle = _portable_obstacle(device) or obstacle or portable.obstacle
        tried = "" if is_hopper(device) else "; it has been run only on Hopper"
        choice = Choice(op, portable.backend, f"the portable kernel suits {device.device_kind} and the shapes{tried}")
    else:
        obstacle = _device_obstacle(device) or obstacle
        choice = Choice(op, "mosaic_gpu", f"{device.device_kind} and the shapes allow it")
    if obstacle and request not in ("auto", "portable"):
        raise refusal(op, request, obstacle)
    return Choice(op, "plain", obstacle) if obstacle else choice


def refusal(op: str, request: str, obstacle: str) -> ValueError:
    return ValueError(f"kernels={request!r} cannot run {op}: {obstacle}. Use kernels='auto' or 'plain'.")


def choose_if_suited(
    op: str, request: str, device: Any, shape_obstacle: str | None, portable: Portable | None = None
) -> Choice:
    """For an op that only speeds some models up. The others get plain JAX under every request, with the reason."""
    if shape_obstacle and request in REQUESTS and request != "plain":
        return Choice(op, "plain", shape_obstacle)
    return choose(op, request, device, None, portable)


def half_precision_obstacle(dtype: DTypeLike) -> str | None:
    if jnp.dtype(dtype) in (jnp.bfloat16, jnp.float16):
        return None
    return f"the kernel takes bfloat16 or float16, not {jnp.dtype(dtype).name}"


def is_hopper(device: Any) -> bool:
    return device.platform == "gpu" and getattr(device, "compute_capability", None) == "9.0"


def runs_portable_kernels(device: Any) -> bool:
    capability = getattr(device, "compute_capability", "")  # an AMD card's is a name, such as gfx942
    return device.platform == "gpu" and capability[:1].isdigit() and float(capability) >= 8


def interprets_warpgroups(count: int) -> bool:
    """The interpreter hangs unless XLA has a thread for each warpgroup, which only a count of CPU devices assures."""
    return jax.default_backend() == "cpu" and jax.local_device_count() > count


def setup_obstacle() -> str | None:
    return _version_obstacle() or _x64_obstacle()


def setup_remedy() -> str | None:
    """What would let the kernels run, if this installation or its configuration keeps them from it."""
    if _version_obstacle():
        return "Install jaxinfer under Python 3.12 or later, which newer releases of JAX need, and upgrade JAX."
    return "Turn jax_enable_x64 off." if _x64_obstacle() else None


def _device_obstacle(device: Any) -> str | None:
    if is_hopper(device):
        return None
    return f"the kernel needs a Hopper GPU, and the device is {device.device_kind}"


def _portable_obstacle(device: Any) -> str | None:
    if runs_portable_kernels(device):
        return None
    return f"the kernel needs an NVIDIA GPU from the A100 on, and the device is {device.device_kind}"


def _version_obstacle() -> str | None:
    if jax.__version_info__ >= MOSAIC_GPU_MIN_JAX:
        return None
    return f"the kernel needs JAX {'.'.join(map(str, MOSAIC_GPU_MIN_JAX))} or later, and this is {jax.__version__}"


def _x64_obstacle() -> str | None:
    return "the kernel computes its indices in 32 bits, and jax_enable_x64 is on" if jax.enable_x64.value else None
