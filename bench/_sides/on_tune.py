"""Runs jobs under Ray Tune, as their folders' names come down a pipe. See tune_client.py."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from ray import tune
from ray.tune.logger import CSVLoggerCallback

from support import loopback_ray


class Trainable(tune.Trainable):
    def setup(self, config):
        import work  # It is imported here so that only the actors import torch through it.

        self.job = SimpleNamespace(**config)
        self.loop = work.Loop(self.job)
        self.stop_file = Path(self.job.folder, "stop")

    def reset_config(self, config):
        self.setup(config)
        return True

    def step(self):
        job, loop = self.job, self.loop
        loss = loop.train(job.step).item()
        periodic = job.save_batches > 0 and loop.done % job.save_batches == 0
        return {
            "loss": loss,
            "should_checkpoint": periodic or loop.save_is_due(),
            "done": loop.done >= job.batches or self.stop_file.exists(),
        }

    def save_checkpoint(self, folder):
        self.loop.save(Path(folder, "state.pt"))

    def load_checkpoint(self, folder):
        self.loop.load(Path(folder, "state.pt"))


def fit(folder):
    job = json.loads((folder / "job.json").read_text())
    tuning = tune.TuneConfig(
        num_samples=job["trials"], max_concurrent_trials=1, reuse_actors=job["reuse_actors"]
    )
    running = tune.RunConfig(
        name="tune",
        storage_path=str(folder),
        verbose=0,
        callbacks=[CSVLoggerCallback()],
        failure_config=tune.FailureConfig(max_failures=5),
        checkpoint_config=tune.CheckpointConfig(num_to_keep=2, checkpoint_at_end=False),
    )
    results = tune.Tuner(Trainable, param_space=job, tune_config=tuning, run_config=running).fit()
    if results.errors:
        raise results.errors[0]


def main(pipe):
    descriptor = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)  # The writer may be gone already.
    os.set_blocking(descriptor, True)
    with os.fdopen(descriptor) as requests, loopback_ray.local(log_to_driver=False):
        for line in requests:
            fit(folder := Path(line.removesuffix("\n")))
            (folder / "done").touch()


if __name__ == "__main__":
    main(sys.argv[1])
