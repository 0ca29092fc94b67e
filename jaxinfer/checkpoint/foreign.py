"""Says what a checkpoint is, when it is in a format that does not load."""

import fnmatch
from collections.abc import Collection

from jaxinfer.core.errors import CheckpointError

_PICKLE = (
    "a PyTorch pickle, which can run code when it is read. Only safetensors can be loaded: "
    "if you trust it, load it in transformers and call save_pretrained."
)
# The first match counts, since an adapter's folder often holds pickles too.
_KINDS = {
    "adapter_model.*": "a PEFT adapter (LoRA), and not a whole model. "
    "Give it to ji.LLM, which loads its base model too, or to ji.load_adapter.",
    "adapters.safetensors": "an MLX adapter, and not a whole model. Use a checkpoint in the layout of transformers.",
    "*.gguf": "GGUF. Choose it by the end of its name, after a colon, as in 'owner/repo:Q4_K_M'.",
    "weights*.npz": "in the format of MLX. Use the safetensors checkpoint that it was made from.",
    **dict.fromkeys(["pytorch_model*.bin", "*.pth", "*.pt", "*.ckpt"], _PICKLE),
}


def refuse_foreign_files(checkpoint: str, filenames: Collection[str]) -> None:
    """For a checkpoint that lacks a config or weights. Goes by the names alone, and opens nothing."""
    for pattern, kind in _KINDS.items():
        for filename in sorted(filenames):
            if fnmatch.fnmatch(filename.lower(), pattern):
                raise CheckpointError(f"{checkpoint} cannot be loaded: {filename} is {kind}")
