"""How a checkpoint is quantised: first by what its config declares, and then by its tensors."""

from collections.abc import Callable

from jaxinfer.checkpoint.formats import parts
from jaxinfer.checkpoint.formats.awq_gptq import AWQ, GPTQ
from jaxinfer.checkpoint.formats.compressed_tensors import CompressedTensors
from jaxinfer.checkpoint.formats.fp8 import FP8
from jaxinfer.checkpoint.formats.mxfp4 import MXFP4
from jaxinfer.checkpoint.tensors import USE_THE_ORIGINAL, Tensors
from jaxinfer.core.errors import CheckpointError
from jaxinfer.core.quoting import excerpt
from jaxinfer.core.warning import warn
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.families import FAMILIES
from jaxinfer.models.families.reader import ConfigReader
from jaxinfer.models.quantization import LEFT_WIDE, with_chosen_schemes, with_quantization
from jaxinfer.models.weights import TensorSlice
from kernels_pallas.quantized.weight import Scheme

FORMATS: dict[str, Callable[[ConfigReader], parts.Format]] = {
    "fp8": FP8,
    "compressed-tensors": CompressedTensors,
    "awq": AWQ,
    "gptq": GPTQ,
    "mxfp4": MXFP4,
}


def read_format(config: ModelConfig) -> parts.Format:
    reader = ConfigReader(config.origin.config)
    if "bits" in reader.section("quantization"):
        raise CheckpointError(f"This checkpoint is quantised for MLX, which is not supported. {USE_THE_ORIGINAL}")
    reader.require("quantization", {})
    if not (section := reader.section("quantization_config")):
        return parts.Format()
    if (method := str(section.get("quant_method", "an unnamed method")).lower()) not in FORMATS:
        raise parts.unsupported(excerpt(method))
    try:
        return FORMATS[method](ConfigReader(section))
    except CheckpointError as error:
        if "quantization_config" in str(error):
            raise
        raise CheckpointError(f"{error} That is in its quantization_config, for {method}.") from None


def default_for_a_model(config: ModelConfig) -> str | None:
    """A Model of block FP8 is widened unless that is asked for, since programs take gradients of it. LLM keeps it."""
    return "none" if isinstance(stored := read_format(config), FP8) and any(stored.block) else None


def as_declared(config: ModelConfig, quantization: str | None) -> ModelConfig:
    """An estimate, for use before the weights download or without them."""
    stored, prefixes = read_format(config), FAMILIES[config.family].prefixes

    def choose(pieces: list[TensorSlice]) -> Scheme | None:
        first = pieces[0]
        module = first.tensor.removesuffix(".weight")
        names = [module.replace(prefixes[0], prefix, 1) for prefix in prefixes]
        return None if first.role.endswith(LEFT_WIDE) else stored.scheme_of(names, first.shape[-1])

    if type(stored) is not parts.Format:
        config = with_chosen_schemes(config, (), choose, "quantized")
    return as_asked(config, quantization)


def as_stored(config: ModelConfig, tensors: Tensors, quantization: str | None) -> ModelConfig:
    def choose(pieces: list[TensorSlice]) -> Scheme | None:
        schemes = {tensors[piece.tensor].scheme for piece in pieces}
        if len(schemes) > 1 and quantization is None:
            warn(f"{pieces[0].tensor} is not quantised like those of the other experts, so all of them are widened.")
        return schemes.pop() if len(schemes) == 1 else None

    if any(tensor.scheme for tensor in tensors.values()):
        config = with_chosen_schemes(config, tensors, choose)
    return as_asked(config, quantization)


def as_asked(config: ModelConfig, quantization: str | None) -> ModelConfig:
    return config if quantization is None else with_quantization(config, quantization)


def join_tensors(config: ModelConfig, tensors: Tensors) -> Tensors:
    stored = read_format(config)
    if type(stored) is not parts.Format:
        tensors = {name: tensor for name, tensor in tensors.items() if not parts.CALIBRATION.fullmatch(name)}
    return stored.join(tensors)
