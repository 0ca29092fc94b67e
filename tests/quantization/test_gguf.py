"""GGUF files, against the `gguf` package's own dequantisation and transformers' own reader."""

import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import huggingface_hub
import jax
import numpy as np
import pytest
import tokenizers
import transformers

import jaxinfer as ji
from jaxinfer.checkpoint import shards
from jaxinfer.checkpoint.gguf import blocks
from jaxinfer.checkpoint.gguf.config import ARCHITECTURES
from kernels_pallas.quantized.weight import widen
from tests import tiny
from tests.checkpoint_files import assert_same_model
from tests.quantization import gguf_writer
from tests.test_hub import REPO, hub  # noqa: F401

TOKENS = tiny.random_tokens(2, 12)
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "original_max_position_embeddings": 8192}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
K_SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 128}
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
TEXT = "Déjà vu:  12345 foxes'll\n\n\tjump, 日本語 🙂 <|im_end|> x"


def assert_same_weights(got, expected):
    """A norm has had 1 added and taken away, and a rate has been through exp and log."""
    assert got.config.mixers == expected.config.mixers and got.config.feed_forwards == expected.config.feed_forwards
    assert (got.config.multipliers, got.config.norm) == (expected.config.multipliers, expected.config.norm)
    for ours, theirs in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=5e-7)


IN_GGUF = [
    name
    for name, config in tiny.CONFIGS.items()
    if config["model_type"] in [each[0] for each in ARCHITECTURES.values()]
    and name != "llama3-rope"
    and "sliding_window" not in config
]


@pytest.mark.parametrize("name", blocks.TYPES)
def test_each_block_type_is_exact(name):
    rng = np.random.default_rng(0)
    data = gguf_writer.encode(rng.normal(size=(2, 3, 512)).astype(np.float32), name, rng)
    weight = blocks.read_blocks(name, data)
    np.testing.assert_array_equal(widen(weight), gguf.quants.dequantize(data, gguf.GGMLQuantizationType[name]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", IN_GGUF)
def test_a_float32_file_is_the_checkpoint_that_it_was_made_from(wide, tmp_path, monkeypatch, name):
    monkeypatch.setattr(shards, "CHUNK_ENTRIES", 64 * 21)
    renormalised = (
        {"norm_topk_prob": True, "mlp_only_layers": ()} if name == "qwen3_moe" else {}
    )  # GGUF has no other kind
    folder = wide(name, mtp=name.startswith("qwen3_5"), **renormalised)
    model = ji.load(gguf_writer.write(folder, tmp_path / "model.gguf"))
    assert_same_weights(model, ji.load(folder))
    ji.save(model, tmp_path / "saved")
    configs = [transformers.AutoConfig.from_pretrained(each) for each in (tmp_path / "saved", folder)]
    assert type(configs[0]) is type(configs[1])
    assert_same_model(ji.load(tmp_path / "saved"), model)


def test_tensors_that_newer_converters_fuse(wide, tmp_path):
    def fuse(tensors):
        pairs = {"attn_qkv_gate": "attn_qkv attn_gate", "ssm_beta_alpha": "ssm_beta ssm_alpha"}
        for fused, parts in (pairs | {"ffn_gate_up_exps": "ffn_gate_exps ffn_up_exps"}).items():
            tensors[f"blk.0.{fused}.weight"] = np.concatenate(
                [tensors.pop(f"blk.0.{part}.weight") for part in parts.split()], -2
            )

    folder = wide("qwen3_5_moe", mtp=True)
    assert_same_weights(ji.load(gguf_writer.write(folder, tmp_path / "model.gguf", edit=fuse)), ji.load(folder))


def test_llama_3s_rope_is_recognised_by_its_divisors(wide, tmp_path):
    folder = wide("llama3-rope", rope_parameters=tuple(LLAMA3.items()), max_position_embeddings=2**16)
    stretched = tiny.Reference(folder).model.model.rotary_emb.inv_freq.numpy()
    divisors = (5e4 ** -(np.arange(16) / 16) / stretched).astype(np.float32)
    path = gguf_writer.write(
        folder, tmp_path / "a.gguf", edit=lambda tensors: tensors.update({"rope_freqs.weight": divisors})
    )
    assert_same_weights(ji.load(path), ji.load(folder))
    gguf_writer.write(folder, path, edit=lambda tensors: tensors.update({"rope_freqs.weight": divisors[::-1]}))
    with pytest.raises(ji.CheckpointError, match=r"rope_freqs.weight does not hold Llama 3's"):
        ji.load(path)


def mixed(name):
    """Every type, and different ones within what is otherwise one product."""
    kinds = {"token_embd": "Q4_K", "output": "Q6_K", "attn_v": "Q6_K", "attn_qkv": "Q5_K", "ssm_alpha": "Q8_0"}
    kinds |= {
        "ssm_beta": "F16",
        "attn_output": "BF16",
        "ffn_down": "Q4_0",
        "ffn_down_exps": "Q6_K",
        "ffn_up_shexp": "Q8_0",
    }
    return kinds.get(name.split(".")[-2], "Q4_K")


@pytest.mark.filterwarnings("ignore:compressed-tensors has no form")
@pytest.mark.slow_except("llama")
@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "qwen3_5", "qwen3_5_moe"])
def test_a_quantized_file_gives_the_logits_of_transformers_reading_it(wide, tmp_path, name):
    sizes = K_SIZES | ({"moe_intermediate_size": 768} if "moe" in name else {})  # the size that transformers assumes
    sizes |= {"mlp_only_layers": (), "norm_topk_prob": True} if name == "qwen3_moe" else {}
    path = gguf_writer.write(wide(name, **sizes), tmp_path / "model.gguf", mixed, {"general.name": "tiny"} | tokens())
    model = ji.load(path)
    assert model.config.quantization == "int4 + int8" and model.embedding.kind == "int4"
    logits = ji.forward(model, TOKENS)
    tiny.assert_close(logits, tiny.Reference(tmp_path, gguf_file=path.name).logits(TOKENS))
    on_mesh = ji.load(path, mesh=ji.make_mesh(tp=2))  # which cuts through the blocks of 256
    assert_same_model(ji.reshard(on_mesh, None), model)
    tiny.assert_close(ji.forward(on_mesh, TOKENS), logits)
    ji.save(model, tmp_path / "saved")
    assert_same_model(ji.load(tmp_path / "saved", quantization="none"), ji.quantize(model, "none"))


def tokens(**changes):
    """A vocabulary in SentencePiece's style, of the tiny models' size."""
    words = ["▁", "a", "b", "c", "bc", "ab", "▁a", "▁ab"]
    names = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *words, *(f"w{index}" for index in range(tiny.VOCAB - 13))]
    entries = {"model": "llama", "tokens": names, "scores": [-float(index) for index in range(tiny.VOCAB)]}
    entries |= {"token_type": [2, 3, 3, 6, 6] + [1] * (tiny.VOCAB - 5), "bos_token_id": 1, "eos_token_id": 2} | changes
    return {f"tokenizer.ggml.{key}": value for key, value in entries.items()}


def test_the_files_own_tokenizer_template_and_sampling(wide, tmp_path):
    metadata = tokens() | {
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}",
        "general.sampling.temp": 0.6,
    }
    llm = ji.LLM(path := gguf_writer.write(wide("llama"), tmp_path / "model.gguf", metadata=metadata), max_model_len=16)
    pieces = [tokens()["tokenizer.ggml.tokens"][index] for index in llm.tokenizer.encode("abc abé")]
    assert pieces == ["<s>", "▁a", "bc", "▁ab", "<0xC3>", "<0xA9>"]  # "bc" scores above "ab"
    assert llm.tokenizer.decode(llm.tokenizer.encode("abc abé")[1:]) == "abc abé"
    assert llm.model.config.stop_token_ids == (2,) and llm.default_sampling_params.temperature == 0.6
    ji.save(llm.model, tmp_path / "saved")
    reference, chat = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "saved"),
        [{"role": "user", "content": "ab"}],
    )
    assert reference.encode("abc abé") == ji.load_tokenizer(path).encode("abc abé")
    assert reference.apply_chat_template(chat, tokenize=False) == "<s>ab"
    gguf_writer.write(wide("llama"), path, metadata=tokens(model="gpt2", pre="unheard-of"))
    with pytest.warns(UserWarning, match="gets no tokenizer.*'unheard-of'.*Pass tokenizer="):
        assert ji.LLM(path, max_model_len=16).tokenizer is None


@pytest.mark.parametrize("place", ["folder", "hub"])
def test_choosing_among_files(wide, hub, tmp_path, monkeypatch, place):  # noqa: F811
    folder = hub.folder = tmp_path / "gguf"
    (folder / "big").mkdir(parents=True)
    api = huggingface_hub.HfApi(f"http://127.0.0.1:{hub.server_port}", token=False)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", api.list_repo_files)
    name = str(folder) if place == "folder" else REPO
    gguf_writer.write(wide("llama"), folder / "Tiny-Q8_0.gguf", lambda _: "Q8_0")
    (folder / "mmproj-F16.gguf").touch()
    assert ji.load(name).config.quantization == "int8"
    if place == "hub":
        monkeypatch.setattr("tests.test_hub.COMMIT", "b" * 40)
        shutil.rmtree(tmp_path / "cache")
    gguf_writer.write(wide("llama"), folder / "tiny.q4_0.gguf", lambda _: "Q4_0")
    gguf_writer.write(wide("llama"), folder / "big" / "Tiny-F16.gguf", lambda _: "F16", split_max_tensors=8)
    (folder / "Tiny-BF16.gguf").touch()
    with pytest.raises(ji.CheckpointError, match=r"several GGUF files. Choose one.*Tiny-Q8_0"):
        ji.load(name)
    with pytest.raises(ji.CheckpointError, match="no GGUF file for 'Q4_K_M'"):
        ji.load(f"{name}:Q4_K_M")
    assert not list(tmp_path.glob("cache/**/*.gguf"))
    assert [ji.load(f"{name}:{end}").config.quantization for end in ("Q4_0", "Tiny-Q8_0.gguf", "f16")] == [
        "int4",
        "int8",
        "",
    ]
    first, second, _ = sorted(folder.glob("big/*"))
    assert_same_model(ji.load(second), ji.load(f"{name}:F16"))
    second.unlink()
    with pytest.raises(ji.CheckpointError, match="one of 3 files, and 2 of them"):
        ji.load(first)


def test_names_that_are_alike(wide, tmp_path):
    gguf_writer.write(wide("llama"), tmp_path / "Tiny-Q8_0.gguf", lambda _: "Q8_0", split_max_tensors=8)
    gguf_writer.write(wide("llama"), tmp_path / "Tiny-Q8_0.gguf", lambda _: "F16")  # as if merged from those
    gguf_writer.write(wide("llama"), tmp_path / "Tiny-Q4_0-imatrix.gguf", lambda _: "Q4_0")
    (tmp_path / "Tiny-imatrix.gguf").touch()
    names = ["/Tiny-Q8_0.gguf", ":Q8_0", "/Tiny-Q8_0-00002-of-00003.gguf", ":imatrix"]
    assert [ji.load(f"{tmp_path}{name}").config.quantization for name in names] == ["", "", "int8", "int4"]
    (tmp_path / "Tiny-UD-Q8_0.gguf").touch()
    with pytest.raises(ji.CheckpointError, match=r"several GGUF files.*:Tiny-Q8_0'"):
        ji.load(f"{tmp_path}:Q8_0")
    with pytest.raises(ji.CheckpointError, match=r"The file .*other.gguf does not exist"):
        ji.load(tmp_path / "other.gguf")
    for name in (tmp_path / "Tiny-Q8_0.gguf", "owner/repo:Q8_0"):
        with pytest.raises(ji.CheckpointError, match="is GGUF, and this takes a config"):
            ji.plan_placement(name)


def test_bad_files_are_named(wide, tmp_path, monkeypatch):
    def refused(message, **options):
        if options:
            gguf_writer.write(wide("llama", **K_SIZES), path, **options)
        with pytest.raises(ji.CheckpointError, match=message):
            ji.load(path)

    path = tmp_path / "model.gguf"
    refused("ffn_up.weight of .* has the GGUF type TQ2_0", type_of=lambda name: "TQ2_0" if "up" in name else "F32")
    refused("lacks the tensor .*1.attn_k.weight", edit=lambda tensors: tensors.pop("blk.1.attn_k.weight"))
    refused(
        "has the tensor .*0.ffn_up.scale", edit=lambda tensors: tensors.update({"blk.0.ffn_up.scale": np.ones(1, "f")})
    )
    refused("'llama' with experts is not supported", metadata={"llama.expert_count": 8})
    refused("type 'adapter'", metadata={"general.type": "adapter"})
    refused("sliding_window=4", metadata={"llama.attention.sliding_window": 4})
    whole = gguf_writer.write(wide("llama"), path, lambda _: "Q8_0", tokens()).read_bytes()
    for size in (3, 20, 200, 3000, len(whole) // 2, len(whole) - 40):
        path.write_bytes(whole[:size])
        refused("model.gguf is truncated")
    path.write_bytes(whole.replace(b"llama", b"mamba"))
    refused("architecture 'mamba' is not supported")
    end = whole.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 16
    path.write_bytes(whole[:end] + b"\xee" + whole[end + 1 :])
    refused("unknown type: .*238")
    monkeypatch.setitem(sys.modules, "gguf", None)
    refused(r"pip install 'jaxinfer\[gguf\]'")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp's llama-quantize is not on the PATH")
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
def test_smollm_as_llama_cpp_quantizes_it_answers_a_chat(smollm, tmp_path, kind):
    folder = Path(
        huggingface_hub.snapshot_download(smollm, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"])
    )
    wide = gguf_writer.write(folder, tmp_path / "wide.gguf", lambda _: "BF16")
    subprocess.run(["llama-quantize", wide, tmp_path / f"{kind}.gguf", kind], check=True, capture_output=True)
    with ji.LLM(f"{tmp_path}:{kind}", max_model_len=128) as llm:
        (answer,) = llm.chat(CHAT, ji.SamplingParams(temperature=0, max_tokens=60))
        assert (
            llm.tokenizer.encode(TEXT)
            == tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
        )
    assert "Paris" in answer.text and answer.finish_reason == "stop"
