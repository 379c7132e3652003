"""The writer that a trial gets from its context."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.driving import Driver
from support.trials.one_weight import Tally


class Writing(Tally):
    def train_batch(self, batch, epoch_idx, batch_idx):
        writer = self.context.get_tensorboard_writer()
        writer.add_scalar("sample", batch.item(), batch_idx)
        if self.context.is_replaying():
            writer.add_scalars("several", {"a": 1}, batch_idx)
        return {}


def test_the_writer_is_flushed_with_each_step_and_drops_what_is_replayed(tmp_path):
    driver = Driver(Writing, tmp_path)
    for replaying in (True, False, True, False):
        driver.engine.progress.replaying = replaying
        driver.train(1)
    try:
        [file] = (tmp_path / "tensorboard").iterdir()
        written = EventAccumulator(str(file)).Reload().Scalars("sample")
    finally:
        driver.trial.context.get_tensorboard_writer().close()
    assert [(each.step, each.value) for each in written] == [(1, 2), (3, 4)]
