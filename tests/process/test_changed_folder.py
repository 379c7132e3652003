"""A trial's folder changes under its writer, or under a reader."""

import errno
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import xxhash

import trialog
from support import events, noisy, replays, results, run
from support.embedding import under_trio
from trialog._replay import branches
from trialog._store.folder import Folder


def empty(folder):
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def replace_the_log(folder):
    shutil.copy(folder / "events.log", folder / "copy").replace(folder / "events.log")


CHANGES = {
    "the log is replaced": (replace_the_log, 5),
    "the log is deleted": (lambda folder: (folder / "events.log").unlink(), 5),
    "the folder is emptied": (empty, 0),
    "the folder is removed": (shutil.rmtree, 0),
}


@pytest.mark.parametrize(("change", "kept"), CHANGES.values(), ids=CHANGES)
def test_the_call_fails_and_the_same_one_then_works(runtime, undisturbed, scene, change, kept):
    scene.cue(5, "self.context.get_output_dir()")
    with runtime.open_trial(scene.folder, scene.config()) as trial:
        trial.train(5)
        change(scene.folder)
        with pytest.raises(trialog.StorageError, match="replaced or removed"):
            trial.train(3)
        assert trial.state.steps_completed == 5
    with runtime.open_trial(scene.folder, scene.config()) as trial:
        assert trial.state.steps_completed == kept
        trial.run()
    assert trial.state.digest == undisturbed["digest"]


def test_a_writer_whose_log_was_replaced_deletes_no_checkpoint(runtime, tmp_path):
    with runtime.open_trial(tmp_path, noisy({"checkpoint_storage.save_trial_latest": 1})) as trial:
        trial.train(1)
        held = trial.checkpoint()
        trial.train(1)
        replace_the_log(tmp_path)
        with pytest.raises(trialog.StorageError):
            trial.checkpoint()
    assert list((tmp_path / "checkpoints").iterdir()) == [held.path]


@pytest.mark.parametrize("when", ["before the opening", "before the restore"])
def test_a_checkpoint_that_is_half_copied_is_left_to_arrive(runtime, undisturbed, tmp_path, when):
    file = run(runtime, tmp_path, noisy(), until=24).checkpoints[-1].path / "state.pt"
    whole = file.read_bytes()
    with file.open("r+b", buffering=0) as arriving:
        arriving.truncate(100 if when == "before the opening" else len(whole))
        with runtime.open_trial(tmp_path) as trial:
            arriving.truncate(100)
            trial.run()
        arriving.write(whole)
    state = run(runtime, tmp_path)
    assert file.read_bytes() == whole
    assert file.parent in [each.path for each in state.checkpoints]
    assert results(tmp_path) == undisturbed


READERS = {
    "export": lambda runtime, folder: replays.load_weights(runtime, folder, "latest"),
    "fork": lambda runtime, folder: runtime.fork(folder, folder.with_name("fork")),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_reader_outlasts_the_pruning_of_its_checkpoint(
    runtime, scene, monkeypatch, caplog, read, when
):
    link, once = Folder.take_checkpoint, iter([True])

    def prune():
        if next(once, False):
            trial.train(1)
            trial.checkpoint()

    def racing(*arguments):
        if when == "before":
            prune()
        problem = link(*arguments)
        prune()
        return problem

    config = scene.config({"checkpoint_storage.save_trial_latest": 1})
    with runtime.open_trial(scene.folder, config) as trial:
        trial.train(3)
        first = trial.checkpoint()
        scene.cue(0, "pass")
        monkeypatch.setattr(Folder, "take_checkpoint", racing)
        read(runtime, scene.folder)
    assert not first.path.exists()
    assert (scene.unused_cues(), caplog.text) == (["do-0"], "")


def test_no_checkpoint_is_hashed_or_deleted_on_the_event_loop(runtime, tmp_path, monkeypatch):
    threads = []

    def noting(call):
        return lambda *a, **k: (threads.append(threading.current_thread()), call(*a, **k))[1]

    monkeypatch.setattr(shutil, "rmtree", noting(shutil.rmtree))
    monkeypatch.setattr(xxhash, "xxh3_128", noting(xxhash.xxh3_128))
    run(runtime, tmp_path / "a", noisy())
    replays.load_weights(runtime, tmp_path / "a", "latest")
    replays.replay(runtime, tmp_path / "a", start=28)
    with pytest.raises(trialog.ConfigError):
        runtime.fork(tmp_path / "a", tmp_path / "b", overrides={"searcher.max_length": 1})
    assert threads and runtime._portal._thread not in threads


def test_a_failure_to_give_way_reaches_that_trial_alone(runtime, undisturbed, tmp_path):
    everything = {"hyperparameters.global_batch_size": 6, "resources.slots_per_trial": 3}
    with runtime.open_trial(tmp_path / "idle", noisy()) as idle:
        idle.train(2)
        idle.checkpoint()
        shutil.rmtree(idle.path / "scratch")
        (idle.path / "scratch").touch()
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(run, runtime, tmp_path / "other", noisy(everything), 1)
            assert other.result(100).steps_completed == 1
        (idle.path / "scratch").unlink()
        with pytest.raises(trialog.StorageError, match="Not a directory"):
            idle.train(1)
        idle.run()
    assert idle.state.digest == undisturbed["digest"]
    assert not events(idle.path, "WorkerLost")


def test_an_answer_from_memory_is_refused_once_the_folder_is_gone(runtime, tmp_path):
    with runtime.open_trial(tmp_path / "a", noisy({"searcher.max_length": 1})) as trial:
        trial.run()
        shutil.rmtree(tmp_path / "a")
        with pytest.raises(trialog.StorageError, match="was removed"):
            trial.run()


def test_a_reader_on_another_file_system_copies_what_may_yet_be_pruned(
    runtime, tmp_path, monkeypatch
):
    def across_file_systems(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    async def rebuild(inner):
        async with branches.rebuild(inner._coordinator, tmp_path, "latest") as (checkpoint, _):
            shutil.rmtree(tmp_path / "checkpoints")
            return (checkpoint / "state.pt").read_bytes()

    whole = (
        run(runtime, tmp_path, noisy(), until=2).checkpoints[-1].path / "state.pt"
    ).read_bytes()
    monkeypatch.setattr(Path, "hardlink_to", across_file_systems)
    assert under_trio(runtime, rebuild) == whole
