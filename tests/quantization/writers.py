"""Writes a checkpoint in a quantised format, and beside it the wide one that has the same values.

compressed-tensors packs and unpacks its own. AWQ, GPTQ and MXFP4 have no library that runs here, so they are packed
code by code from their definitions.
"""

import json
import shutil

import numpy as np
import safetensors.torch
import torch

from tests.checkpoint_files import edit_json

WIDE_MODULES = ["lm_head", "mlp.gate", "shared_expert_gate", "in_proj_a", "in_proj_b"]


def rewrite(source, folder, quantize, config):
    """`quantize(name, weight)` returns the stored tensors and the values that they stand for. Returns both folders."""
    exact, stored = safetensors.torch.load_file(source / "model.safetensors"), {}
    for name, weight in exact.items():
        module = name.removesuffix(".weight")
        if weight.ndim == 2 and "_proj" in name and not module.endswith(tuple(WIDE_MODULES)):
            tensors, values = quantize(module, weight)
            stored, exact[name] = stored | tensors, torch.as_tensor(values).float()
        else:
            stored[name] = weight
    for kind, tensors in {"stored": stored, "exact": exact}.items():
        tensors = {name: torch.as_tensor(tensor).contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(
            tensors, shutil.copytree(source, folder / kind) / "model.safetensors", {"format": "pt"}
        )
    edit_json(folder / "stored" / "config.json", quantization_config=config)
    return folder / "stored", folder / "exact"


def compressed_tensors(source, folder, preset, **weights):
    """Each matrix goes through the library as a model of one Linear, since transformers fuses its experts."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, config = preset_name_to_scheme(preset, ["Linear"]), {}
    scheme.weights = scheme.weights.model_copy(update=weights)

    def quantize(module, weight):
        model = torch.nn.Sequential(layer := torch.nn.Linear(*weight.shape[::-1], bias=False))
        layer.weight.data = weight
        apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}), show_progress=False)
        high = weight.abs().max() * (0.6 + torch.rand(layer.weight_scale.shape))  # so that every scale differs
        whole = {"global_scale": generate_gparam(-high.max(), high.max())} if preset == "NVFP4" else {}
        scale, zero = calculate_qparams(-high * (0.3 + torch.rand(high.shape)), high, scheme.weights, **whole)
        for name, value in {"scale": scale, "zero_point": zero, **whole}.items():
            if (parameter := getattr(layer, f"weight_{name}", None)) is not None:
                parameter.data = value.reshape(parameter.shape).to(parameter.dtype)
        (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
        tensors = {module + name[1:]: tensor.clone() for name, tensor in model.state_dict().items()}
        if not config:
            (folder / "config.json").write_text("{}")
            compressor.update_config(str(folder))
            config.update(json.loads((folder / "config.json").read_text())["quantization_config"])
            config["ignore"] = [f"re:.*{name}$" for name in WIDE_MODULES]
        if preset in ("NVFP4", "MXFP4"):  # the library widens these to bfloat16
            return tensors, _fp4_values(
                *(tensors.get(f"{module}.weight_{name}") for name in ("packed", "scale", "global_scale"))
            )
        compressor.decompress_model(model)
        return tensors, layer.weight.data

    torch.manual_seed(0)
    return rewrite(source, folder, quantize, config)


def _fp4_values(packed, scales, divisor):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    scales = 2.0 ** (scales.float() - 127) if divisor is None else scales.float() / divisor
    return values * scales.repeat_interleave(values.shape[1] // scales.shape[1], dim=1)


def _words(codes, bits, places=None):
    """Packs along the last axis. `places[i]` is the code that goes into a word's i-th field."""
    per_word = 32 // bits
    fields = codes.reshape(len(codes), -1, per_word).astype(np.uint32)
    return sum(fields[..., code] << np.uint32(bits * field) for field, code in enumerate(places or range(per_word)))


def _integers(rng, weight, bits, group, symmetric=False):
    outputs, inputs = weight.shape
    groups = -(-inputs // group)
    zeros = np.full((groups, outputs), 2 ** (bits - 1)) if symmetric else rng.integers(2**bits, size=(groups, outputs))
    scales = (rng.uniform(1, 3, (groups, outputs)) * inputs**-0.5 / 2**bits).astype(np.float16)
    return rng.integers(2**bits, size=(inputs, outputs)), zeros, scales


def awq(source, folder, group=32):
    rng, places = np.random.default_rng(0), [0, 2, 4, 6, 1, 3, 5, 7]

    def quantize(module, weight):
        codes, zeros, scales = _integers(rng, weight, 4, group)
        of_input = np.arange(len(codes)) // group
        words = {
            name: _words(each, 4, places).view(np.int32) for name, each in {"qweight": codes, "qzeros": zeros}.items()
        }
        tensors = {f"{module}.{name}": each for name, each in (words | {"scales": scales}).items()}
        return tensors, ((codes - zeros[of_input]) * scales[of_input].astype(np.float32)).T

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return rewrite(source, folder, quantize, config | {"modules_to_not_convert": WIDE_MODULES})


def gptq(source, folder, bits=4, group_size=32, desc_act=False, sym=False, checkpoint_format="gptq"):
    config = {
        "quant_method": "gptq",
        **{key: value for key, value in locals().items() if key not in ("source", "folder")},
    }
    rng = np.random.default_rng(0)

    def quantize(module, weight):
        group = weight.shape[1] if group_size == -1 else group_size
        codes, zeros, scales = _integers(rng, weight, bits, group, sym)
        of_input = (rng.permutation(len(codes)) if desc_act else np.arange(len(codes))) // group
        ones = _words(np.ones_like(zeros), bits) * np.uint32(checkpoint_format == "gptq")
        tensors = {
            "qweight": _words(codes.T, bits).T.view(np.int32),
            "qzeros": (_words(zeros, bits) - ones).view(np.int32),
        }
        tensors |= {"scales": scales, "g_idx": of_input.astype(np.int32), "bias": np.zeros(len(weight), np.float16)}
        values = ((codes - zeros[of_input]) * scales[of_input].astype(np.float32)).T
        return {f"{module}.{name}": each for name, each in tensors.items()}, values

    return rewrite(source, folder, quantize, config)


def block_fp8(source, folder, block=(32, 32)):
    def quantize(module, weight):
        sizes = block or weight.shape
        scales = (0.5 + torch.rand(*(-(-size // part) for size, part in zip(weight.shape, sizes, strict=True)))) / 100
        spread = scales.repeat_interleave(sizes[0], 0).repeat_interleave(sizes[1], 1)[: len(weight), : weight.shape[1]]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        static = {} if block else {f"{module}.input_scale": torch.ones(())}
        return {
            f"{module}.weight": codes,
            f"{module}.weight_scale_inv": scales if block else scales[0, 0],
            **static,
        }, codes.float() * spread

    torch.manual_seed(0)
    config = {"quant_method": "fp8", "activation_scheme": "dynamic" if block else "static", "weight_block_size": block}
    return rewrite(source, folder, quantize, config | {"modules_to_not_convert": WIDE_MODULES})


def mxfp4(source, folder):
    """Only the experts, stacked as gpt-oss has them. transformers' own conversion gives their values."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng, tensors = np.random.default_rng(0), safetensors.torch.load_file(source / "model.safetensors")
    stored = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for first in [name for name in tensors if name.endswith(".experts.0.down_proj.weight")]:
        (hidden, units), experts = tensors[first].shape, first.removesuffix(".0.down_proj.weight")
        for parts, (outputs, inputs) in {("gate", "up"): (2 * units, hidden), ("down",): (hidden, units)}.items():
            blocks = torch.as_tensor(rng.integers(256, size=(8, outputs, inputs // 32, 16), dtype=np.uint8))
            scales = torch.as_tensor(rng.integers(120, 124, blocks.shape[:-1], np.uint8))
            stored |= {
                f"{experts}.{'_'.join(parts)}_proj_{key}": each
                for key, each in {"blocks": blocks, "scales": scales}.items()
            }
            for index, values in enumerate(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT):
                runs = zip(parts, values.chunk(len(parts)), strict=True)
                tensors |= {f"{experts}.{index}.{part}_proj.weight": run.contiguous().clone() for part, run in runs}
    for kind, each in {"stored": stored, "exact": tensors}.items():
        safetensors.torch.save_file(
            each, shutil.copytree(source, folder / kind) / "model.safetensors", {"format": "pt"}
        )
    edit_json(folder / "stored" / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder / "stored", folder / "exact"


def gpt_oss_mxfp4(source, folder):
    """Random codes in the place of its experts' matrices."""
    rng, tensors = np.random.default_rng(0), safetensors.torch.load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = rng.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        scales = rng.integers(120, 124, blocks.shape[:-1], np.uint8)
        tensors |= {f"{name}_blocks": torch.as_tensor(blocks), f"{name}_scales": torch.as_tensor(scales)}
    stored = shutil.copytree(source, folder / "stored")
    safetensors.torch.save_file(tensors, stored / "model.safetensors", {"format": "pt"})
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_json(stored / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    return stored
