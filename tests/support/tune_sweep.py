"""The sweep of test_tune.py, which runs this through `loopback_ray.python`."""

import json
import sys
from pathlib import Path

from ray import tune
from ray.tune.schedulers import ASHAScheduler

import trialog
from support import loopback_ray, noisy

POINTS = [{"lr": 0.01}, {"lr": 0.01, "too_big_at": 1}, {"lr": 1e-6}]


class PausingASHA(ASHAScheduler):
    """Pauses the first trial once."""

    has_paused = False

    def on_trial_result(self, tune_controller, trial, result):
        decision = super().on_trial_result(tune_controller, trial, result)
        if self.has_paused:
            return decision
        self.has_paused = True
        return self.PAUSE


class InOrder(tune.search.Searcher):
    def __init__(self):
        super().__init__()
        self.points = list(POINTS)

    def suggest(self, trial_id):
        return self.points.pop(0) if self.points else self.FINISHED

    def on_trial_complete(self, trial_id, result=None, error=False):
        pass


class Listener(tune.Callback):
    """Collects each trial's reports, since Tune's result files may lose lines on a restore."""

    def __init__(self):
        self.reports = {}

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.reports.setdefault(trial.trial_id, []).append(dict(result))


def sweep(folder, listener):
    scheduler = PausingASHA("steps_completed", grace_period=12, max_t=100, reduction_factor=2)
    how = tune.TuneConfig(
        metric="error",
        mode="min",
        scheduler=scheduler,
        search_alg=InOrder(),
        num_samples=len(POINTS),
        reuse_actors=True,
    )
    trainable = trialog.tune.trainable(noisy({"entrypoint": "tuned:Tuned"}))
    where = tune.RunConfig(storage_path=str(folder), verbose=0, callbacks=[listener])
    return tune.Tuner(trainable, tune_config=how, run_config=where).fit()


if __name__ == "__main__":
    folder, listener = Path(sys.argv[1]), Listener()
    with loopback_ray.local(num_cpus=1):
        grid = sweep(folder, listener)
    told = {
        "best": grid.get_best_result().config,
        "errors": list(map(str, grid.errors)),
        "trials": [
            {
                "checkpoint": result.checkpoint and result.checkpoint.path,
                "checkpoints": len(list(Path(result.path).glob("checkpoint_*"))),
                "reports": listener.reports[result.metrics["trial_id"]],
            }
            for result in grid
        ],
    }
    (folder / "told.json").write_text(json.dumps(told, default=str))
