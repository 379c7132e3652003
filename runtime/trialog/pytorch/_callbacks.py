"""Hooks into a trial's life."""

from typing import Any


class PyTorchCallback:
    """Override the hooks that you need. What they change must go in a `state_dict`."""

    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None:
        """A worker has built the trial. This runs again after each restart."""

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        """A checkpoint is about to be restored, and may be edited."""

    def on_training_start(self) -> None:
        """The worker is ready. This runs again after each restart."""

    def on_training_epoch_start(self, epoch_idx: int) -> None:
        """Runs before the epoch's order is drawn."""

    def on_training_epoch_end(self, epoch_idx: int) -> None: ...

    def on_training_workload_end(
        self, avg_metrics: dict[str, Any], batch_metrics: list[dict[str, Any]]
    ) -> None: ...

    def on_validation_start(self) -> None: ...

    def on_validation_epoch_start(self) -> None:
        """Runs only for a trial with `evaluate_batch`."""

    def on_validation_epoch_end(self, outputs: list[dict[str, Any]]) -> None:
        """Runs only for a trial with `evaluate_batch`, with what that returned."""

    def on_validation_end(self, metrics: dict[str, Any]) -> None: ...

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        """May add to what is saved. It must change nothing in the trial."""

    def on_checkpoint_end(self, checkpoint_dir: str) -> None:
        """An older name for `on_checkpoint_write_end`."""

    def on_checkpoint_write_end(self, checkpoint_dir: str) -> None:
        """A checkpoint is on disk. Later batches may have run since it was taken."""

    def on_checkpoint_upload_end(self, uuid: str) -> None: ...

    def on_trial_shutdown(self) -> None:
        """The worker is about to end, unless it was killed."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...
