"""Tiny checkpoints that transformers builds, saves and runs.

Every dimension differs from the others and every weight is random, norms and biases included, so that a swapped
axis or a missed `1 + weight` changes the logits.
"""

import copy
import functools
import json
import re

import numpy as np
import safetensors.numpy

from tests.family_table import HYBRID, TABLE, VOCAB

CONFIGS = {name: row.config for name, row in TABLE.items()}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}


def save_checkpoint(name, folder, **changes):
    """Qwen3.5 is saved as published: nested under an image model, and in shards."""
    import torch
    import transformers

    torch.manual_seed(0)
    if name == "qwen3_5" and not changes:
        config = transformers.Qwen3_5Config(text_config=dict(HYBRID), vision_config=dict(_VISION))
        model = transformers.Qwen3_5ForConditionalGeneration(config)
    else:
        config = transformers.AutoConfig.for_model(**copy.deepcopy(CONFIGS[name] | changes))
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for tensor_name, weight in (*model.named_parameters(), *stored_buffers(model).items()):
            weight.normal_(std=weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.3)
            if re.search(r"norm|ln_.\.weight", tensor_name) and (
                "linear_key_head_dim" not in CONFIGS[name] or "linear_attn" in tensor_name
            ):
                weight += 1
            if tensor_name.endswith(("scale", "scalar")):
                weight += 1
            if "A_log" in tensor_name:
                weight -= 2.5  # a long memory, or a lost state would soon stop mattering
    model.save_pretrained(folder, max_shard_size="200KB" if name == "qwen3_5" and not changes else "1GB")


def stored_buffers(model):
    """Weights that have no gradient."""
    return {
        name: each for name, each in model.named_buffers() if name in model.state_dict() and each.is_floating_point()
    }


def add_mtp_head(folder, *, fuse_experts=False):
    """Gives a hybrid checkpoint a random head, with the tensors of its attention layer under `mtp.`."""
    rng, tensors = np.random.default_rng(1), {}
    files = sorted(folder.glob("*.safetensors"))
    for name, tensor in (item for file in files for item in safetensors.numpy.load_file(file).items()):
        if ".layers.1." in name:
            tensors["mtp.layers.0." + name.partition(".layers.1.")[2]] = tensor.shape
    size = tensors["mtp.layers.0.input_layernorm.weight"][0]
    tensors |= {f"mtp.{name}.weight": (size,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    for name, shape in sorted((tensors | {"mtp.fc.weight": (size, 2 * size)}).items()):
        tensors[name] = rng.normal(0, shape[-1] ** -0.5 if len(shape) > 1 else 0.3, shape).astype(np.float32)
    experts = "mtp.layers.0.mlp.experts"
    if fuse_experts:
        gate, up, down = (
            np.stack([tensors.pop(f"{experts}.{index}.{part}_proj.weight") for index in range(8)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{experts}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{experts}.down_proj": down}
    safetensors.numpy.save_file(safetensors.numpy.load_file(files[0]) | tensors, files[0], {"format": "pt"})
    if (index := folder / "model.safetensors.index.json").exists():
        listing = json.loads(index.read_text())
        listing["weight_map"] |= dict.fromkeys(tensors, files[0].name)
        index.write_text(json.dumps(listing))
    return folder


def add_mtp_layer(folder):
    """DeepSeek's head: one more layer, here with the last one's shapes, and copies of the embedding and the head."""
    rng, stored = np.random.default_rng(1), safetensors.numpy.load_file(file := folder / "model.safetensors")
    shapes = {name.partition(".layers.1.")[2]: each.shape for name, each in stored.items() if ".layers.1." in name}
    (size,) = shapes["input_layernorm.weight"]
    shapes |= {f"{name}.weight": (size,) for name in ("enorm", "hnorm", "shared_head.norm")}
    own = {
        "embed_tokens.weight": stored["model.embed_tokens.weight"],
        "shared_head.head.weight": stored["lm_head.weight"],
    }
    for name, shape in sorted((shapes | {"eh_proj.weight": (size, 2 * size)}).items()):
        own[name] = rng.normal("norm" in name, shape[-1] ** -0.5 if len(shape) > 1 else 0.3, shape).astype(np.float32)
    safetensors.numpy.save_file(stored | {f"model.layers.2.{name}": own[name] for name in own}, file, {"format": "pt"})
    return folder


class Reference:
    """transformers in float32."""

    def __init__(self, path, **options):
        import torch
        import transformers

        self.torch = torch
        self.model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, **options).eval()

    def logits(self, tokens):
        with self.torch.no_grad():
            return self.model(self.torch.tensor(np.asarray(tokens)).long()).logits.numpy()

    @functools.cached_property
    def head(self):
        import transformers

        model = copy.deepcopy(self.model)
        model.config.num_mtp_layers = 1
        if hasattr(model.config, "kv_lora_rank"):
            model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]  # its own are the published models'
        else:
            del model.model.layers[2]  # it copies the classes of the last layer, which must be the attention
            model.config.mtp_layer_types = ["full_attention"]
        return transformers.modeling_layers.MtpModel.from_pretrained(model, device_map={"": "cpu"}).eval()

    def draft_logits(self, sequence, drafts):
        """For each of `drafts` after `sequence`, the head's logits given the ones before it. Nothing is cached."""
        torch, ids, logits = self.torch, list(map(int, sequence)), []
        with torch.no_grad():
            hidden = self.model(torch.tensor([ids[:-1]]), output_hidden_states=True).hidden_states[-1]
            for draft in drafts:
                positions = torch.arange(len(ids) - 1)[None]
                guess = self.head.forward_layer(0, hidden, positions, None, input_ids=torch.tensor([ids[1:]]))[:, -1:]
                logits.append(self.model.lm_head(guess)[0, 0].numpy())
                hidden, ids = torch.cat([hidden, guess], dim=1), [*ids, int(draft)]
        return np.stack(logits)

    def greedy(self, prompt, count, **options):
        ids = self.torch.tensor(np.asarray([prompt])).long()
        mask = self.torch.ones_like(ids)
        output = self.model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False, **options)
        return output[0, len(prompt) :].tolist()


def random_tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(1, VOCAB, shape, dtype=np.int32)


def assert_close(got, expected, tolerance=1e-4):
    """The largest error in each vector of logits, relative to its largest value."""
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    assert got.shape == expected.shape
    error = np.abs(got - expected).max(axis=-1) / np.abs(expected).max(axis=-1)
    assert error.max() < tolerance, f"relative error {error.max():.1e}"
