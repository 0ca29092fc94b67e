"""All of a Mamba2 decoding step that lies between its two projections. The layer itself is the plain version."""

from kernels_pallas.mamba2.api import mix_tokens, select
from kernels_pallas.mamba2.inputs import MixerWeights

__all__ = ["MixerWeights", "mix_tokens", "select"]
