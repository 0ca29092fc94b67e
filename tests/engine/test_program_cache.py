"""A new engine loads its programs without tracing them, but never one that was compiled for anything else."""

import dataclasses
import logging

import jax
import pytest

import jaxinfer as ji
from jaxinfer.engine import compilation, program_cache
from tests.tiny import CONFIGS

PROMPT, PARAMS = [[5, 1, 9, 3]], ji.SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
CONFIG = CONFIGS["llama"] | {"num_hidden_layers": 1}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """JAX's own cache stays off."""
    monkeypatch.setattr(compilation, "has_kernels", lambda config: True)
    monkeypatch.setattr(program_cache, "_folder", lambda: tmp_path)
    return tmp_path


@pytest.fixture
def compiled(monkeypatch):
    calls, compile_ = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *arguments: calls.append(1) or compile_(*arguments))
    return calls


def answer(model, **options):
    with ji.LLM(model, max_num_seqs=1, max_model_len=64, **options) as llm:
        (completion,) = llm.generate(PROMPT, PARAMS)
    return completion.token_ids, completion.logprobs


def test_other_weights_reuse_the_programs_and_a_damaged_file_is_replaced(folder, compiled, caplog):
    answer(ji.random_model(CONFIG))
    assert len(compiled) == len(list(folder.iterdir())) == 3
    other = ji.random_model(CONFIG, seed=1)
    tokens, logprobs = answer(other)
    assert len(compiled) == 3
    assert logprobs == pytest.approx(ji.token_logprobs(other, [PROMPT[0] + tokens])[0, 4:].tolist(), abs=1e-5)

    (file,) = folder.glob("edit-*")
    file.write_bytes(file.read_bytes()[:100])
    with caplog.at_level(logging.WARNING):
        assert answer(other) == (tokens, logprobs)
    assert len(compiled) == 4 and "cannot be read" in caplog.text and file.stat().st_size > 100


def file_for(model, **settings):
    entry = program_cache.Entry.find("decode", (jax.eval_shape(lambda: model),), settings, jax.devices()[0])
    return entry and entry.file


def test_whatever_changes_a_program_changes_its_key(folder, monkeypatch):
    model = ji.random_model(CONFIG)
    files = [file_for(model), file_for(model, chunk=64), file_for(ji.random_model(CONFIG, dtype="bfloat16"))]
    files += [file_for(ji.random_model(CONFIG | each)) for each in ({"rms_norm_eps": 0.1}, {"rope_theta": 77.0})]
    assert file_for(ji.random_model(CONFIG, seed=1)) == files[0]
    with jax.default_matmul_precision("highest"):
        files.append(file_for(model))
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=1")
    files.append(file_for(model))
    monkeypatch.setattr(program_cache, "_SOURCE", program_cache._SOURCE[1:])
    files.append(file_for(model))
    assert None not in files and len(set(files)) == len(files)


@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_has_a_key(family, folder):
    assert file_for(jax.eval_shape(lambda: ji.random_model(CONFIGS[family], quantization=None)))


def test_a_program_with_a_users_code_is_not_kept(folder):
    @dataclasses.dataclass(frozen=True)
    class Own:
        size: int = 1

    model = ji.random_model(CONFIG)
    assert [file_for(model, plugin=each) for each in (Own(), Own, lambda x: x)] == [None] * 3
    assert file_for(ji.random_model(CONFIG, mesh=ji.make_mesh(tp=2))) is None


def test_the_source_counts_by_its_contents_and_an_editors_lock_file_does_not(tmp_path):
    (file := tmp_path / "jaxinfer" / "one.py").parent.mkdir()
    (file.parent / ".#one.py").symlink_to("nowhere")
    digests = [file.write_text(text) and program_cache._digest_source(tmp_path) for text in ("a = 1", "a = 2", "a = 1")]
    assert digests[0] == digests[2] != digests[1]


@pytest.mark.parametrize(
    ("changes", "is_kept"),
    [
        ({}, True),
        ({"jax_compilation_cache_dir": "gs://bucket"}, False),
        ({"jax_compilation_cache_max_size": 10**9}, False),
        ({"jax_enable_compilation_cache": False}, False),
    ],
)
def test_it_follows_the_settings_of_jaxs_cache(changes, is_kept, tmp_path, monkeypatch):
    settings = jax.config.values | {"jax_compilation_cache_dir": str(tmp_path), "jax_enable_compilation_cache": True}
    monkeypatch.setattr(type(jax.config), "values", settings | changes)
    assert program_cache._folder() == (tmp_path / "programs" if is_kept else None)
