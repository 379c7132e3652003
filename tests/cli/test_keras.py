"""The Keras example survives a kill with either optimizer. Each worker imports Keras anew."""

import pytest
from click.testing import CliRunner

import trialog
from support import CHECKOUT, TRIALS, events
from trialog._cli.export import export

pytestmark = pytest.mark.slow

EXAMPLE = trialog.Config.load(CHECKOUT / "runtime/trialog/examples/keras_mlp/config.yaml")


def train_through_a_kill(runtime, folder, overrides):
    """Check that a second worker, restored from a checkpoint, reaches the first one's bits.

    Return the validation metrics from before and after the training.
    """
    overrides = overrides | {"entrypoint": "quick_keras:Quick"}
    config = trialog.Config.from_dict(EXAMPLE.to_dict(), TRIALS, overrides)
    with runtime.open_trial(folder, config, faults=["kill-worker@validation=3"]) as trial:
        untrained = trial.validate().validation_metrics
        trial.train(6)
        saved = trial.checkpoint()
        trial.train(6)
        trained = trial.validate().validation_metrics
        assert trial.validate().validation_metrics == trained
    assert [each.checkpoint for each in events(folder, "WorkerStarted")] == [None, saved.uuid]
    assert trial.state.diverged_at is None
    assert trained["val_loss"] < untrained["val_loss"]
    return untrained, trained


def test_both_optimizers_resume_with_the_same_bits_and_the_export_loads(runtime, tmp_path):
    _, trained = train_through_a_kill(
        runtime, tmp_path / "keras", {"hyperparameters.optimizer": "keras"}
    )
    weights = str(tmp_path / "weights.safetensors")
    exported = CliRunner().invoke(export, [str(tmp_path / "keras"), weights])
    assert exported.exit_code == 0, exported.output

    loaded, _ = train_through_a_kill(
        runtime, tmp_path / "torch", {"hyperparameters.optimizer": "torch", "data.weights": weights}
    )
    assert loaded == trained
