"""Runs the scripts that use Lightning, transformers and Accelerate, each in a folder of its own."""

import collections
import re

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support import results, run
from support.scripting import config, run_through, unusable

TIMING = re.compile("runtime|per_second|preparation_time")


def settings(library, style, folder, **overrides):
    """The config of a style, whose script writes its own files beside the trial's `folder`."""
    files_of(folder).mkdir(parents=True, exist_ok=True)
    return config(f"with_{library}.py", *style.split(), workdir=str(files_of(folder)), **overrides)


def files_of(folder):
    return folder.with_name(f"{folder.name} files")


def outcome(folder):
    """All that no fault may change, in the trial and in the library's own files."""
    found, files = results(folder), files_of(folder)
    del found["training"]  # The step that a kill interrupts may be divided differently.
    for row in found["validation"]:
        row["metrics"] = {k: it for k, it in row["metrics"].items() if not TIMING.search(k)}
    found["batch"] = [
        {name: each for name, each in row["metrics"].items() if each is not None}
        for row in found["batch"]
    ]
    boards = collections.defaultdict(list)
    for board in {each.parent for each in files.rglob("events.out.*")}:
        events = EventAccumulator(str(board), purge_orphaned_data=False).Reload()
        for tag in filter(lambda it: not TIMING.search(it), events.Tags()["scalars"]):
            boards[tag].append(sorted((each.step, each.value) for each in events.Scalars(tag)))
    boards.pop("hp_metric", None)  # Lightning writes this as each worker starts.
    saved = (*files.rglob("*.ckpt"), *files.rglob("*.safetensors"))
    return found | {
        "boards": boards,
        "tables": [each.read_text() for each in files.rglob("metrics.csv")],
        "checkpoints": sorted(str(each.relative_to(files)) for each in saved),
    }


def same_as_calm(runtime, calm, folder, library, style, faults, **overrides):
    """Check that faults change nothing, and that each checkpoint is of use."""
    state = run_through(runtime, folder, settings(library, style, folder, **overrides), faults)
    assert state.status == "completed"
    assert unusable(folder) == []
    expected = outcome(calm)
    for key, found in outcome(folder).items():
        assert found == expected[key], key
    return state


def calm_runs(runtime, tmp_path_factory):
    """A function that gives the folder of a style's run with no fault, which it makes once."""
    folders = {}

    def calm(library, style):
        if (library, style) not in folders:
            folder = tmp_path_factory.mktemp(library) / "calm"
            assert run(runtime, folder, settings(library, style, folder)).status == "completed"
            folders[library, style] = folder
        return folders[library, style]

    return calm
