"""Exports a model's weights as of any batch."""

import functools
import re
import shutil
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from trialog._coordinator.runtime import Coordinator, open_coordinator
from trialog._coordinator.trial.controller import TrialController
from trialog._coordinator.trial.mode import RunMode
from trialog._coordinator.trial.worker_group import WorkerUnusable
from trialog._core.lifecycle import Goal
from trialog._core.slots import SingleTrialSlots
from trialog._core.state import State
from trialog._errors import ConfigError, TrialogError
from trialog._replay.branches import rebuild
from trialog._store.branch import At, write_untrained
from trialog._store.config import StrPath
from trialog._store.disk import Disk, writing
from trialog_wire import messages
from trialog_wire.codec import pack

_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_MODEL_CARD = "README.md"


@frozen
class ExportOptions:
    """Which weights to export."""

    at: At = None
    model: str | None = None
    root: Path | None = None
    trainable: bool = False


async def weights_at(path: StrPath, options: ExportOptions) -> dict[str, Any]:
    """A model's weights after any batch, rebuilt if no checkpoint of that batch is kept."""
    async with (
        open_coordinator(SingleTrialSlots()) as coordinator,
        rebuild(coordinator, path, options.at, options.root) as (checkpoint, state),
    ):
        from trialog._engine.state.weights import read_model

        choice = _choice(options, state)
        return await coordinator.platform.offload(lambda: read_model(checkpoint, choice)[1])


async def export_built(
    path: StrPath, out: Path, options: ExportOptions, as_folder: bool
) -> messages.Exported:
    """Have a worker build the trial anew, and write `out` from that model and the weights.

    Only the built model knows what is trainable, and how its library saves it.
    """
    async with (
        open_coordinator(SingleTrialSlots()) as coordinator,
        rebuild(coordinator, path, options.at, options.root) as (checkpoint, state),
        coordinator.scratch("trialog-export-") as scratch,
    ):
        draft, choice = Path(scratch, "export"), _choice(options, state)
        command = messages.Export(str(checkpoint), choice, str(draft), as_folder, options.trainable)
        exported = await _on_built(coordinator, path, state, scratch, command)
        await coordinator.platform.offload(lambda: _publish(draft, out))
    return exported


def _choice(options: ExportOptions, state: State) -> messages.WeightsChoice:
    best = pack(state.best.metrics) if options.at == "best" and state.best else None
    return messages.WeightsChoice(options.model, best, type(options.at) is int)


async def _on_built(
    coordinator: Coordinator, path: StrPath, state: State, scratch: Path, command: messages.Export
) -> messages.Exported:
    async def ask(trial: TrialController) -> messages.Exported:
        await trial.supervisor.pursue(Goal.PREPARE)
        assert trial.supervisor.session, "the goal PREPARE ends with workers"
        # A script's writes are redirected, except for those into its trial's folder.
        inside = trial.supervisor.session.workers.scratch / "export"
        try:
            result = await trial.supervisor.session.ask(evolve(command, out=str(inside)))
            inside.rename(command.out)
        except WorkerUnusable as unusable:
            failure = unusable.failure
            assert failure, "no checkpoint was restored, and no grace given"
            if failure.type == "ConfigError":
                raise ConfigError(failure.message) from None
            cause = failure.traceback.strip() or failure.message
            raise TrialogError(f"The model could not be exported.\n{cause}") from None
        finally:
            await trial.supervisor.release(run_hooks=False)
        assert isinstance(result, messages.Exported), result
        return result

    source, target = coordinator.folder(path), coordinator.folder(scratch / "trial")
    write = functools.partial(write_untrained, coordinator.opener, source, target, state)
    mode = RunMode(replaying=True, single_attempt=True)
    async with coordinator.open_branch(target, write, mode) as trial:
        return await trial.calls.call(functools.partial(ask, trial))


def _publish(draft: Path, out: Path) -> None:
    """Move each file into place whole. Other files in a folder stay, such as a tokenizer's."""
    files = {out / each.relative_to(draft): each for each in draft.rglob("*") if each.is_file()}
    with writing(out):
        for stale in out.iterdir() if out.is_dir() else ():
            if _WEIGHTS.fullmatch(stale.name) and stale not in files:
                raise ConfigError(
                    f"{stale} holds other weights, which from_pretrained might load. Remove it, or "
                    "choose another folder."
                )
        disk = Disk()
        for target, source in (files or {out: draft}).items():
            if not (target.name == _MODEL_CARD and target.exists()):
                disk.ensure_folder(target.parent)
                try:
                    shutil.move(source, beside := target.with_name(f".{target.name}.new"))
                    beside.replace(target)
                finally:
                    disk.remove(beside)
