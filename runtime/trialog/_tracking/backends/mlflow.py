"""Keeps one MLflow run, which is found by a tag that holds the trial's id."""

import contextlib
import json
import os
import re
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import mlflow
import xxhash
from mlflow.entities import Metric, Param, RunTag

from trialog._inspect.scalars import ScalarRow
from trialog._tracking.backend import FAILURES, Description, Run

_ID_TAG, _STATUS_TAG, _AMENDED = "trialog.trial_id", "trialog.status", "amended."
_DEFAULT_EXPERIMENT = "0"
_AT_ONCE = 1000
_LONGEST_KEY, _LONGEST_VALUE = 230, 6000
_NOT_IN_KEYS = re.compile(r"[^\w.:/ -]|^[./]|(?<=/)[./]|/$|^$")
_STATUSES = {
    "running": "RUNNING",
    "completed": "FINISHED",
    "stopped": "FINISHED",
    **dict.fromkeys(FAILURES, "FAILED"),
}


class MlflowBackend:
    """Asks the run which steps each metric has, and sends the others."""

    def __init__(self, run: Run) -> None:
        # The client would repeat a request whose answer was lost, and so might make a second run.
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
        _create_database(mlflow.get_tracking_uri())
        self._client = mlflow.MlflowClient()
        found = self._find_or_create(run)
        self._id, self._params, self._tags = found.info.run_id, found.data.params, found.data.tags
        history = self._client.get_metric_history
        self._held = {key: {it.step for it in history(self._id, key)} for key in found.data.metrics}
        self._metrics: list[Metric] = []
        self._description: Description | None = None

    def add(self, row: ScalarRow) -> None:
        for tag, value in row.values.items():
            if row.step not in self._held.get(key := _key(tag), ()):
                # With the log's time, a request that arrives twice is stored once by a database.
                self._metrics.append(Metric(key, float(value), int(row.time * 1000), row.step))
        if len(self._metrics) >= _AT_ONCE:
            self._send_metrics()

    def describe(self, description: Description) -> None:
        self._description = description

    def flush(self) -> None:
        self._send_metrics()
        if description := self._description:
            self._send_config(description.config)
            self._send_status(description)
            self._description = None

    def finish(self) -> None:
        """Do nothing, since each request was answered before the next."""

    def _find_or_create(self, run: Run) -> Any:
        name, number = (os.environ.get(f"MLFLOW_EXPERIMENT_{it}") for it in ("NAME", "ID"))
        if name:
            known = self._client.get_experiment_by_name(name)
            number = known.experiment_id if known else self._client.create_experiment(name)
        number = number or _DEFAULT_EXPERIMENT
        found = self._client.search_runs(
            [number], f"tags.`{_ID_TAG}` = '{run.trial_id}'", order_by=["attributes.start_time"]
        )
        if found:
            return found[0]
        return self._client.create_run(
            number, tags={_ID_TAG: run.trial_id}, run_name=_text(run.name)
        )

    def _send_metrics(self) -> None:
        if self._metrics:
            self._client.log_batch(self._id, self._metrics, synchronous=True)
            self._metrics = []

    def _send_config(self, config: Mapping[str, Any]) -> None:
        """MLflow never changes a parameter, so a later value goes into a tag."""
        params, tags = {}, {}
        for name, value in _flattened(config, ""):
            if (key := _key(name)) not in self._params:
                params[key] = value
            elif value != self._tags.get(_AMENDED + key, self._params[key]):
                tags[_AMENDED + key] = value
        self._client.log_batch(
            self._id,
            params=[Param(*each) for each in params.items()],
            tags=[RunTag(*each) for each in tags.items()],
            synchronous=True,
        )
        self._params, self._tags = self._params | params, self._tags | tags

    def _send_status(self, description: Description) -> None:
        self._client.set_tag(self._id, _STATUS_TAG, description.status, synchronous=True)
        if (status := _STATUSES.get(description.status, "KILLED")) == "RUNNING":
            self._client.update_run(self._id, status)
        else:
            self._client.set_terminated(self._id, status, int(description.time * 1000))


def _create_database(uri: str) -> None:
    """Have a new SQLite store appear whole.

    MLflow builds one in many transactions, and cannot open what a kill between them has left. Two
    trials that begin together would also build it at the same time.
    """
    if (
        not (named := re.fullmatch(r"sqlite:///([^?%:]+)", uri))
        or (path := Path(named[1])).exists()
    ):
        return
    with tempfile.TemporaryDirectory(prefix="trialog-mlflow-") as scratch:
        mlflow.MlflowClient(f"sqlite:///{scratch}/new.db")
        with contextlib.closing(sqlite3.connect(f"{scratch}/new.db")) as database:
            content = database.serialize()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # Another sender was first, or MLflow must build it.
            path.hardlink_to(draft)
    finally:
        draft.unlink(missing_ok=True)


def _flattened(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            text = _text(value) if isinstance(value, str) else json.dumps(value)
            yield f"{prefix}{name}", text[:_LONGEST_VALUE]


def _key(name: str) -> str:
    """A name that MLflow accepts. One that had to change gets a hash, so that no two merge."""
    key = _NOT_IN_KEYS.sub("_", name)[:_LONGEST_KEY]
    return key if key == name else f"{key}-{xxhash.xxh32_hexdigest(_text(name).encode())}"


def _text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
