"""`trialog run --test`: each part of a trial once, and a check that a restore changes nothing."""

import tempfile

from trialog._cli.progress import showing
from trialog._cli.text import metrics_line, show
from trialog._coordinator.incarnation import Manner
from trialog._coordinator.runtime import open_runtime
from trialog._core.placement import SlotSpec
from trialog._errors import TrialFailed
from trialog._store.config import Config
from trialog._store.opening import Opening
from trialog_wire.events import CheckpointDropped

_MANNER = Manner(rehearsal=True, refuse_divergence=True)
_KEEP_BOTH = {"checkpoint_storage.save_trial_latest": 2, "recovery.checkpoint_interval": 0}


async def rehearse(config: Config, slots: SlotSpec) -> None:
    with tempfile.TemporaryDirectory(prefix="trialog-test-") as scratch:
        async with (
            open_runtime(slots) as runtime,
            runtime._open(scratch, Opening(config, _KEEP_BOTH), _MANNER) as trial,
            showing(trial),
        ):
            passed = [f"a batch: {metrics_line((await trial.train(1)).avg_metrics)}"]
            if (shape := trial._ledger.state.shape) and shape.validates:
                passed.append(
                    f"a validation: {metrics_line((await trial.validate()).validation_metrics)}"
                )
            await trial.checkpoint()
            await trial.train(1)
            unbroken = await trial.checkpoint()
            await trial.pause()
            trial._ledger.append(CheckpointDropped(unbroken.uuid))
            restored = await trial.checkpoint()
    if restored.digest != unbroken.digest:
        raise TrialFailed(
            "Batch 1 gives other weights after a restore than without one. "
            "Look for state that is in no state_dict, or a private random generator."
        )
    for part in (*passed, "a checkpoint", "a restore, and the next batch with the same bits"):
        show(f"ok  {part}")
