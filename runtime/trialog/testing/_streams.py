"""A ready-made workload stream, for tests of a trial."""

from typing import Any

from trialog import workload
from trialog._core.config.parsing import parse_length


class TrainAndValidate:
    """A workload stream that trains `steps` steps of `scheduling_unit` batches each.

    It validates after every `validation_freq` steps, and ends early if the trial asks to stop. Pass
    it, or the generator that `send` returns, to `trial.drive`, which returns `result()`.
    """

    def __init__(self, steps: int = 1, validation_freq: int = 1, scheduling_unit: int = 1) -> None:
        self._plan = steps, validation_freq, scheduling_unit
        self.training_metrics: list[dict[str, Any]] = []
        """The training metrics of each batch."""
        self.avg_training_metrics: list[dict[str, Any]] = []
        """The averaged training metrics of each step."""
        self.validation_metrics: list[dict[str, Any]] = []
        """The metrics of each validation."""

    def __iter__(self) -> workload.Stream:
        return self.send(*self._plan)

    def send(
        self, steps: int, validation_freq: int = 1, scheduling_unit: int = 1
    ) -> workload.Stream:
        """Return a stream with these arguments in place of the constructor's.

        As it starts, the stream raises `ConfigError` unless `steps` and `validation_freq` are
        positive whole numbers. It also clears the metrics, since `drive` feeds a stream from its
        beginning.
        """
        parse_length({"batches": steps}, "steps")
        parse_length({"batches": validation_freq}, "validation_freq")
        self.training_metrics, self.avg_training_metrics, self.validation_metrics = [], [], []
        interceptor = workload.WorkloadResponseInterceptor()
        for step in range(1, steps + 1):
            yield from interceptor.send(workload.train_workload(step, scheduling_unit))
            response = interceptor.metrics_result()
            self.training_metrics += response["metrics"]["batch_metrics"]
            self.avg_training_metrics.append(response["metrics"]["avg_metrics"])
            if step % validation_freq == 0 and not response["stop_requested"]:
                yield from interceptor.send(workload.validation_workload())
                response = interceptor.metrics_result()
                self.validation_metrics.append(response["metrics"]["validation_metrics"])
            if response["stop_requested"]:
                break
        return self.result()

    def result(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Return the training metrics of each batch, and the metrics of each validation."""
        return self.training_metrics, self.validation_metrics
