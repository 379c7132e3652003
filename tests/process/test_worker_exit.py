"""A worker that is no longer needed ends as a Python program would."""

import pytest

from support import run
from support.disturbances import wait_until_gone


def test_files_that_the_trial_left_open_are_flushed(runtime, scene):
    scene.cue(0, "self.notes = (self.context.get_output_dir() / 'notes').open('w')")
    scene.cue(1, "self.notes.write('kept')")
    run(runtime, scene.folder, scene.config(), until=2)
    assert (scene.folder / "output" / "notes").read_text() == "kept"


def test_a_pool_that_the_trial_left_open_does_not_hold_up_the_end(runtime, scene):
    scene.cue(0, "from concurrent import futures; self.pool = futures.ProcessPoolExecutor(1)")
    scene.cue(1, "print(self.pool.submit(os.getpid).result())")
    scene.cue("shutdown", "pass")
    run(runtime, scene.folder, scene.config({"recovery.hang_timeout": 0}), until=2)
    assert scene.unused_cues() == []
    wait_until_gone([int((scene.folder / "logs" / "worker.log").read_text())])


def test_programs_that_the_trial_started_end_with_it(runtime, scene):
    scene.cue(0, "import subprocess; print(subprocess.Popen(['sleep', '600']).pid)")
    scene.cue(1, "threading.Thread(target=loop_forever).start()")
    assert run(runtime, scene.folder, scene.config(), until=2).restarts == 0
    wait_until_gone([int((scene.folder / "logs" / "worker.log").read_text())])


def test_a_trial_may_replace_stdout_with_a_bare_writer(runtime, scene):
    scene.cue(0, "import sys; sys.stdout = type('Tee', (), {'write': len})()")
    assert run(runtime, scene.folder, scene.config(), until=2).restarts == 0


LEAKS = {
    "a process": "import multiprocessing as m; m.Process(target=loop_forever).start()",
    "executors": (
        "from concurrent import futures as f; self.pools = f.ProcessPoolExecutor(1), "
        "f.ThreadPoolExecutor(); [each.submit(time.sleep, 600) for each in self.pools]"
    ),
}


@pytest.mark.parametrize("leak", LEAKS.values(), ids=LEAKS)
def test_what_the_trial_left_running_does_not_hold_up_the_end(runtime, scene, caplog, leak):
    scene.cue(0, leak)
    scene.cue(1, "import atexit; atexit.register(print, 'its own exit handlers ran')")
    run(runtime, scene.folder, scene.config({"recovery.hang_timeout": 0}), until=2)
    assert "left a process or an executor running" in caplog.text
    assert "handlers ran" in (scene.folder / "logs" / "worker.log").read_text()
