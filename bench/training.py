"""An MLP under `trialog run`, with its log and checkpoints, against a bare loop."""

from collections.abc import Iterator
from pathlib import Path

from _figures import Effort, Figure, ratios
from _mlp import PERIOD, bare_command, prepare, running, trial_command


def measure(effort: Effort, scratch: Path) -> Iterator[Figure]:
    prepare(scratch)
    batches = PERIOD + (200 if effort.quick else 3000)  # The first period is a warm-up.
    pace: dict[str, list[float]] = {"bare": [], "trialog": []}
    for turn, side in enumerate(effort.turns(list(pace))):
        name = f"{side}-{turn}"
        if side == "bare":
            command = bare_command(name, batches, PERIOD)
        else:
            command = trial_command(scratch, name, batches, PERIOD)
        with running(scratch, name, command) as run:
            first, *_, last = run.finish()
        pace[side].append(1000 * (last.time - first.time) / (last.batches - first.batches))
    yield Figure("a batch in the bare loop", pace["bare"], "ms")
    yield Figure("a batch under trialog", pace["trialog"], "ms")
    yield Figure("speed against the bare loop", ratios(*pace.values()), at_least=0.85)
