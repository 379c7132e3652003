"""A disk that refuses a write is named, and costs nothing that was logged."""

import errno
import os
import resource

import pytest

import trialog
from support import cli, events, results, run

CHECKPOINT_FAULTS = {
    "EFBIG": "limit_file_size(1000)",
    "ENOSPC": "before_sync('file', lambda: fail_with('ENOSPC'))",
    "EIO": "before_sync('folder', lambda: fail_with('EIO'))",
}


@pytest.mark.parametrize("name", CHECKPOINT_FAULTS)
def test_a_checkpoint_that_cannot_be_written_is_never_committed(runtime, undisturbed, scene, name):
    before = run(runtime, scene.folder, scene.config({"max_restarts": 1}), until=12).checkpoints
    scene.cue("save-20", *[CHECKPOINT_FAULTS[name]] * 2)
    with pytest.raises(trialog.TrialFailed) as raised:
        run(runtime, scene.folder)
    assert f"Cannot write {scene.folder}" in str(raised.value)
    assert os.strerror(getattr(errno, name)) in str(raised.value)
    assert trialog.read(scene.folder).state.checkpoints == before
    assert set(scene.folder.glob("*/**/state.pt")) == {each.path / "state.pt" for each in before}
    run(runtime, scene.folder, retry=True)
    assert results(scene.folder) == undisturbed


def test_a_checkpoint_that_cannot_be_moved_into_place_is_written_again(runtime, undisturbed, scene):
    scene.create(runtime)
    obstacle = scene.folder / "checkpoints"
    scene.cue(0, f"Path({str(obstacle)!r}).touch()")
    with pytest.raises(trialog.TrialogError, match="Cannot write"):
        run(runtime, scene.folder)
    obstacle.unlink()
    run(runtime, scene.folder)
    assert results(scene.folder) == undisturbed


@pytest.mark.parametrize("name", ["ENOSPC", "EDQUOT"])
def test_a_log_that_fills_the_disk_in_mid_event_goes_on_once_there_is_room(
    runtime, undisturbed, scene, monkeypatch, name
):
    scene.create(runtime)
    log, write, number = scene.folder / "events.log", os.write, getattr(errno, name)
    limit = log.stat().st_size + {"ENOSPC": 900, "EDQUOT": 3500}[name]

    def write_to_a_small_disk(descriptor, data):
        if not os.path.samestat(os.fstat(descriptor), log.stat()):
            return write(descriptor, data)
        if room := limit - log.stat().st_size:
            return write(descriptor, data[:room])
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_to_a_small_disk)
        with pytest.raises(trialog.TrialogError, match=f"events.log: {os.strerror(number)}"):
            run(runtime, scene.folder)
    assert log.stat().st_size == limit
    run(runtime, scene.folder)
    assert results(scene.folder) == undisturbed


def test_the_command_says_what_to_do_about_a_full_disk(runtime, scene):
    run(runtime, scene.folder, scene.config(), until=4)
    before = events(scene.folder)
    limit = (scene.folder / "events.log").stat().st_size + 10
    result = cli(
        "resume",
        scene.folder,
        code=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert f"Cannot write {scene.folder / 'events.log'}" in result.stderr
    assert "run the same command again" in result.stderr
    assert events(scene.folder) == before
