"""The config.json with which transformers expects a model."""

from typing import Any

from jaxinfer.models.decoder import Model
from jaxinfer.models.families import FAMILIES
from jaxinfer.models.families.reader import OF_OTHER_MEDIA
from jaxinfer.models.origin import Origin

# Entries about what a saved folder does not hold: an image encoder, quantised weights, code and other files.
_DROPPED = {*OF_OTHER_MEDIA, "text_config", "quantization_config", "auto_map", "transformers_weights"}


def published_config(model: Model, origin: Origin) -> dict[str, Any]:
    """The config that the model was read from, for its text model alone and as the model is now."""
    config, entries = model.config, {key: value for key, value in origin.config.items() if key not in _DROPPED}
    if (text_type := f"{entries['model_type']}_text") in FAMILIES:
        entries["model_type"] = text_type
    if isinstance(names := entries.get("architectures"), list):
        entries["architectures"] = [name.replace("ConditionalGeneration", "CausalLM") for name in names]
    # Other engines take these to mean a head shaped like the model's layers.
    for key in entries.keys() & {"mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers"}:
        entries[key] = int(config.mtp is not None and config.with_schemes(()).mtp == config.with_mtp().mtp)
    if "torch_dtype" in entries:
        entries["torch_dtype"] = model.dtype.name
    return entries | {"dtype": model.dtype.name, "tie_word_embeddings": model.head is None}
