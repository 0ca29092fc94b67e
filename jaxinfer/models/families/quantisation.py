"""Reads how a checkpoint's weights are quantised. Block FP8 is the one scheme that loads."""

from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.quoting import excerpt, quoted
from jaxinfer.models.families.reader import ConfigReader

USE_THE_ORIGINAL = "Use the model that it was made from, in float32, bfloat16, float16 or block FP8."
_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "fp8": "FP8 without blocks"}


def read_fp8_block(reader: ConfigReader) -> tuple[int, int] | None:
    """The rows and columns that share a scale, or None if nothing is quantised."""
    if "bits" in reader.section("quantization"):
        raise CheckpointError(f"This checkpoint is quantised for MLX, which is not supported. {USE_THE_ORIGINAL}")
    reader.require("quantization", {})
    if not (section := reader.section("quantization_config")):
        return None
    scheme = ConfigReader(section)
    method, block = str(scheme.take("quant_method", "an unnamed method")), scheme.items("weight_block_size", int)
    if method != "fp8" or not block:
        raise CheckpointError(
            f"By its quantization_config this checkpoint is quantised with {excerpt(_NAMES.get(method, method))}, "
            f"which is not supported. {USE_THE_ORIGINAL}"
        )
    if len(block) != 2 or min(block) < 1:
        raise CheckpointError(f"The config's weight_block_size is {quoted(block)}; it must be two positive integers.")
    scheme.require("fmt", "e4m3")
    scheme.require("activation_scheme", "dynamic")
    return block[0], block[1]  # its lists of exempt modules are unreliable, so each tensor's dtype decides
