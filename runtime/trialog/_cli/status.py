"""`trialog status`: prints a summary of one trial, or a table of several."""

import contextlib
import math
import stat
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from trialog._cli.options import DIR, json_option
from trialog._cli.text import (
    counted,
    jsonable,
    metrics_line,
    number,
    one_line,
    say,
    show,
    show_json,
)
from trialog._core.state import State
from trialog._errors import TrialogError
from trialog._inspect.history import trial_folder
from trialog._store.disk import Disk
from trialog._store.folder import Folder
from trialog._store.locating import folder_at
from trialog._store.urls import Url
from trialog._store.views import TrialState, state_view

_MOST_HYPERPARAMETERS = 4


@click.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True, type=DIR)
@json_option
def status(folders: tuple[Path, ...], as_json: bool) -> None:
    """Say where trials stand. Several are shown as one table, best first.

    A URL stands for all the trials under it.
    """
    wanted = trial_paths(folders)
    found: dict[Path, tuple[TrialState, State]] = {}
    for path in wanted:
        try:
            folder = trial_folder(path)
            state = folder.read_state()
            found[path] = state_view(state, folder), state
        except TrialogError as error:
            say(f"Error: {error}", style="red")
    if (len(folders) > 1 or wanted != list(folders)) and found and not as_json:
        show("\n".join(_table(found)))
    else:
        for path, (view, _) in found.items():
            if as_json:
                show_json({"path": path} | jsonable(view))
            else:
                show("\n".join(summary(view, path)))
    sys.exit(0 if len(found) == len(wanted) else 2)


def trial_paths(paths: Sequence[Path]) -> list[Path]:
    """The paths to show, with each prefix in a bucket replaced by the trials under it.

    A sweep's journal and trials that have no log yet are left out, since a glob matches them.
    """
    found = []
    for path in paths:
        if isinstance(path, Url):
            found += [each.path for each in folder_at(path).trials()] or [path]
        elif not _can_skip(path):
            found.append(path)
    return list(dict.fromkeys(found or paths))


def _can_skip(path: Path) -> bool:
    """Whether to skip a path that a glob matched: a file, or a folder with no trial in it yet.

    A missing path or a folder of unrelated files is not skipped, so that it is reported.
    """
    folder = Folder(Disk(), path)
    with contextlib.suppress(OSError, TrialogError):
        if not stat.S_ISDIR(path.stat().st_mode):
            return True
        folder.require_vacant()
        return not folder.holds_trial()
    return False


def _table(trials: Mapping[Path, tuple[TrialState, State]]) -> Iterator[str]:
    configs = [state.settings for _, state in trials.values()]
    metrics = {each.searcher.metric for each in configs} - {None}
    varied = varying_keys([each.hyperparameters for each in configs])[:_MOST_HYPERPARAMETERS]
    best = f"best {one_line(*metrics)}" if len(metrics) == 1 else "best"
    rows = [["trial", "status", "batches", best, "restarts", *map(one_line, varied), ""]]
    for path, (view, state) in sorted(trials.items(), key=lambda item: best_first(item[1][1])):
        label = f"{one_line(state.settings.searcher.metric)}=" if len(metrics) > 1 else ""
        values = state.settings.hyperparameters
        rows.append(
            [
                one_line(path),
                view.status,
                str(view.steps_completed),
                label + number(view.best.metric) if view.best else "-",
                str(view.restarts),
                *(number(values.get(name, "-")) for name in varied),
                _trouble(view),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def best_first(state: State) -> tuple[bool, str, bool, float]:
    """A sort key that puts the best trial first, and trials with no best metric last.

    Trials are grouped by their metric and its direction, and compared only within a group.
    """
    searcher, best = state.settings.searcher, state.best.metric if state.best else None
    if best is None:
        return True, "", False, 0
    sign = 1 if searcher.smaller_is_better else -1
    return False, searcher.metric or "", searcher.smaller_is_better, sign * best


def varying_keys(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys whose values are not the same in all the mappings."""
    keys = dict.fromkeys(key for each in mappings for key in each)
    return [key for key in keys if len({repr(each.get(key)) for each in mappings}) > 1]


def _trouble(state: TrialState) -> str:
    if failure := state.failure:
        return f"{one_line(f'{failure.type}: {failure.message}'):.80}"
    return "" if state.diverged_at is None else f"DIVERGED at batch {state.diverged_at}"


def _duration(seconds: float) -> str:
    if not 60 <= seconds < math.inf:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def summary(state: TrialState, folder: Path) -> Iterator[str]:
    """Yield the lines that describe one trial."""
    yield f"{one_line(folder)}: {state.status} after {counted(state.steps_completed)}"
    rows = {"reason": state.reason} if state.reason else {}
    if state.status in ("out_of_memory", "invalid_hp") and state.hyperparameters:
        rows["hparams"] = metrics_line(state.hyperparameters, most=None)
    if state.epochs is not None:
        rows["epochs"] = f"{state.epochs:.2f}".removesuffix(".00")
    rows["time"] = _duration(state.seconds)
    rows |= {"steps": str(state.step_id), "restarts": str(state.restarts)}
    if state.skipped_updates:
        rows["skipped"] = f"{counted(state.skipped_updates, 'update')}, whose gradients overflowed"
    if state.validation_metrics:
        rows["validation"] = f"{metrics_line(state.validation_metrics)} (after {state.last_val})"
    if state.best:
        rows["best"] = f"{number(state.best.metric)} (after {state.best.steps_completed})"
    if state.checkpoints:
        counts = ", ".join(str(each.steps_completed) for each in state.checkpoints)
        rows["checkpoints"] = f"after {counts}"
        rows["digest"] = str(state.digest)
    if state.diverged_at is not None:
        rows["DIVERGED"] = f"at batch {state.diverged_at}: not the bits of an undisturbed run"
    if failure := state.failure:
        where = "" if failure.batch_idx is None else f" (batch {failure.batch_idx})"
        rows["failure"] = f"{one_line(f'{failure.type}: {failure.message}'):.400}{where}"
    for name, value in rows.items():
        yield f"  {name:<12} {value}"
