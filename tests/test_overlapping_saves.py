"""Whatever happens to a save, or beside it, the folder holds one whole checkpoint."""

import itertools
import multiprocessing
import os
import random
import shutil
import threading
import time

import pytest
import safetensors.numpy

import jaxinfer as ji
from jaxinfer.checkpoint import loader, weight_files
from tests.checkpoint_files import assert_same_model, contents, halved
from tests.tiny_tokenizer import save_tokenizer

ROUNDS = 300
SHARD_BYTES = [10**9, 100_000, 60_000]
SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture
def sources(checkpoint, tmp_path, monkeypatch):
    """Three checkpoints that differ in their weights, their templates and their numbers of files."""
    model, folders = ji.load(save_tokenizer(shutil.copytree(checkpoint("llama"), tmp_path / "first"))), []
    for index, size in enumerate(SHARD_BYTES):
        monkeypatch.setattr(weight_files, "SHARD_BYTES", size)
        ji.save(model := halved(model), folder := tmp_path / f"source{index}")
        (folder / "chat_template.jinja").write_text(f"Template {index}")
        folders.append(folder)
    return folders


@pytest.fixture
def target(sources, tmp_path):
    (shutil.copytree(sources[0], tmp_path / "target") / "notes.txt").write_text("Mine")
    return tmp_path / "target"


def which(target, sources):
    """The index of the source whose files, and no others, the target has beside the user's own."""
    return [contents(source) | {"notes.txt": b"Mine"} for source in sources].index(contents(target))


def save_in_rounds(source, target, barrier, shard_bytes=None):
    model, weight_files.SHARD_BYTES = ji.load(source), shard_bytes or weight_files.SHARD_BYTES
    try:
        for _ in range(ROUNDS):
            barrier.wait()
            ji.save(model, target)
            barrier.wait()
    except BaseException:
        barrier.abort()
        raise


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_overlapping_saves_each_leave_one_whole_checkpoint(sources, target, kind):
    if kind == "threads":  # they share SHARD_BYTES
        ji.save(ji.load(sources[1]), sources[1])
        barrier, start = threading.Barrier(3, timeout=120), threading.Thread
    else:
        barrier, start = SPAWN.Barrier(3, timeout=120), SPAWN.Process
    sizes = SHARD_BYTES if kind == "processes" else [None] * 3
    workers = [start(target=save_in_rounds, args=(sources[i], target, barrier, sizes[i]), daemon=True) for i in (1, 2)]
    for worker in workers:
        worker.start()
    try:
        for _ in range(ROUNDS):
            barrier.wait()
            barrier.wait()
            assert which(target, sources) in (1, 2)
    except BaseException:
        barrier.abort()
        raise
    for worker in workers:
        worker.join()


def stopping(monkeypatch, at, action):
    """Calls `action` before the n-th change to the file system."""
    calls = itertools.count()

    def wrap(function):
        def call(*arguments, **options):
            if next(calls) == at:
                action()
            return function(*arguments, **options)

        return call

    for owner, name in [
        (os, "replace"),
        (os, "unlink"),
        (os, "rmdir"),
        (os, "mkdir"),
        (safetensors.numpy, "save_file"),
    ]:
        monkeypatch.setattr(owner, name, wrap(getattr(owner, name)))


def moments(run, folder, scratch, monkeypatch):
    """Yields the folder as a process would leave it that was killed at each point of `run` in turn."""
    for at in itertools.count():
        running, killed = (scratch / f"{name}{at}" for name in ("running", "killed"))
        shutil.copytree(folder, running)
        with monkeypatch.context() as patch:
            stopping(patch, at, lambda running=running, killed=killed: shutil.copytree(running, killed))
            run(running)
        if not killed.exists():
            return
        yield killed


def visible(folder):
    for path in folder.glob(".saving*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return folder


def test_a_kill_at_any_point_leaves_one_whole_checkpoint(sources, target, tmp_path, monkeypatch):
    models, outcomes = {index: ji.load(sources[index]) for index in (0, 2)}, []
    for killed in moments(lambda folder: ji.save(models[2], folder), target, tmp_path, monkeypatch):
        if len(outcomes) % 4 == 0:  # and so does a kill of the load that puts the files in order
            for again in moments(ji.load, killed, tmp_path / f"again{len(outcomes)}", monkeypatch):
                assert_same_model(ji.load(again), models[which(visible(again), sources)])
        ji.save(models[2], saved_over := shutil.copytree(killed, killed.with_suffix(".saved")))
        assert which(saved_over, sources) == 2
        loaded = ji.load(killed)
        outcomes.append(which(visible(killed), sources))
        assert_same_model(loaded, models[outcomes[-1]])
    assert outcomes == sorted(outcomes) and min(outcomes.count(0), outcomes.count(2)) > 10


def save_for_ever(sources, target, started):
    models = [ji.load(source) for source in sources]
    started.set()
    for index in itertools.cycle(range(3)):
        weight_files.SHARD_BYTES = SHARD_BYTES[index]
        ji.save(models[index], target)


@pytest.mark.slow
def test_a_process_that_is_really_killed_leaves_no_lock(sources, target):
    for seed in range(5):
        process = SPAWN.Process(target=save_for_ever, args=(sources, target, started := SPAWN.Event()))
        process.start()
        assert started.wait(120)
        time.sleep(random.Random(seed).uniform(0.02, 0.2))
        process.kill()
        process.join()
        loaded = ji.load(target)
        assert_same_model(
            loaded, ji.load(sources[which(visible(shutil.copytree(target, target.with_name(str(seed)))), sources)])
        )
        ji.save(ji.load(sources[2]), target)
        assert which(target, sources) == 2


def test_an_interrupt_keeps_the_old_checkpoint_until_the_new_one_is_in(sources, target, tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    model, outcomes = ji.load(sources[2]), []
    for at in itertools.count():
        folder = shutil.copytree(target, tmp_path / str(at))
        with monkeypatch.context() as patch:
            stopping(patch, at, interrupt)
            try:
                ji.save(model, folder)
                break
            except KeyboardInterrupt:
                pass
        outcomes.append(which(visible(folder), sources))
    assert outcomes == sorted(outcomes) and outcomes.count(0) > 20


def test_new_weights_alone_arrive_in_one_step(sources, target, tmp_path, monkeypatch):
    """So any reader finds a whole checkpoint, and not only one that knows how to put the files in order."""
    monkeypatch.setattr(weight_files, "SHARD_BYTES", SHARD_BYTES[0])
    ji.save(model := halved(ji.load(target)), sources[1])
    assert {
        which(visible(each), sources)
        for each in moments(lambda folder: ji.save(model, folder), target, tmp_path, monkeypatch)
    } == {0, 1}


def test_a_load_beside_a_save_never_returns_a_mix(sources, target, monkeypatch):
    ji.save(model := ji.load(sources[2]), target)
    read, calls = loader.read_weight, itertools.count()

    def read_beside_a_save(*arguments):
        if next(calls) == 3:
            ji.save(halved(model), target)
        return read(*arguments)

    monkeypatch.setattr(loader, "read_weight", read_beside_a_save)
    with pytest.raises(ValueError, match="saved over while it was being read"):
        ji.load(target)


def test_a_stage_that_is_a_link_moves_nothing(sources, tmp_path):
    before = contents(sources[0])
    (tmp_path / "downloaded" / ".saving").mkdir(parents=True)
    (tmp_path / "downloaded" / ".saving" / "old").symlink_to(sources[0])
    with pytest.raises(ValueError, match=r"has no config\.json"):
        ji.load(tmp_path / "downloaded")
    assert contents(sources[0]) == before


def test_what_an_earlier_release_left_is_named_and_then_cleared(sources, target):
    (target / ".saving-abc" / "old").mkdir(parents=True)
    (target / "config.json").rename(target / ".saving-abc" / "old" / "config.json")
    with pytest.raises(ValueError, match="was killed"):
        ji.load(target)
    ji.save(ji.load(sources[2]), target)
    assert which(target, sources) == 2
