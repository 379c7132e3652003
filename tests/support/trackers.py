"""Runs the trackers' real clients with no network but loopback, and reads what they stored."""

import contextlib
import json
import os
import sqlite3
import struct
import subprocess

import psutil
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import trialog
from support import TRIALOG
from support.loopback_ray import namespace

ALL = "--track=tensorboard", "--track=mlflow", "--track=wandb"
_WANDB_BLOCK, _WANDB_HEADER = 1 << 15, 7


class Lab:
    """A folder in which commands run, and so the place of MLflow's and W&B's local stores."""

    def __init__(self, path):
        if not namespace():
            pytest.skip("Needs a network namespace: unshare, ip, and the right to make one")
        self.path = path
        ours = ("MLFLOW_", "WANDB_", "DATABRICKS_")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(ours)} | {
            "DO_NOT_TRACK": "true",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_MODE": "offline",
            **{f"WANDB_{it}_DIR": str(path / ".own") for it in ("CACHE", "CONFIG", "DATA")},
        }

    @contextlib.contextmanager
    def started(self, *arguments, program=TRIALOG):
        command = [*namespace(), *program, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=self.path, env=self.env, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def cli(self, *arguments, code=0, **options):
        """Run a command to its end, and return what it printed to stderr."""
        with self.started(*arguments, **options) as process:
            out, errors = process.communicate()
        assert process.returncode == code, out + errors
        return errors

    def query(self, sql, *arguments):
        with contextlib.closing(sqlite3.connect(self.path / "mlflow.db", timeout=60)) as database:
            return database.execute(sql, arguments).fetchall()

    def mlflow_points(self):
        return sorted(self.query("select key, step, iif(is_nan, 'nan', value) from metrics"))

    def wandb_records(self):
        """The records of the one offline run, which lie in blocks as in LevelDB's log."""
        from wandb.proto.wandb_internal_pb2 import Record

        (file,) = self.path.glob("wandb/offline-run-*/*.wandb")
        data, at, record = file.read_bytes(), _WANDB_HEADER, b""
        while at < len(data):
            if (left := -at % _WANDB_BLOCK) < _WANDB_HEADER:
                at += left
            length, part = struct.unpack_from("<HB", data, at + 4)
            at += _WANDB_HEADER + length
            record += data[at - length : at]
            if part in (1, 4):
                yield Record.FromString(record)
                record = b""

    def wandb_points(self):
        kept = (each.history.item for each in self.wandb_records() if each.HasField("history"))
        return points_of_wandb(map(wandb_values, kept))


def wandb_values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def points_of_wandb(rows):
    return sorted(
        (tag, row["steps_completed"], "nan" if value != value else value)
        for row in rows
        for tag, value in row.items()
        if "/" in tag
    )


def logged_points(folder):
    """Each number of a trial's validations and steps, with its tag and batch count."""
    return sorted(
        (f"{kind}/{name}", row["steps_completed"], value)
        for kind in ("training", "validation")
        for row in trialog.read(folder).metrics(kind)
        for name, value in row["metrics"].items()
        if isinstance(value, int | float)
    )


def as_float32(points):
    return [(tag, step, *struct.unpack("f", struct.pack("f", it))) for tag, step, it in points]


def board_values(folder):
    files = sorted((folder / "output" / "tensorboard" / "trialog").glob("*"))
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    return [(event.step, value) for event in events for value in event.summary.value]


def board_points(folder):
    numbers = (each for each in board_values(folder) if each[1].HasField("simple_value"))
    return sorted((value.tag, step, value.simple_value) for step, value in numbers)


def board_texts(folder, tag):
    values = (value for _, value in board_values(folder) if value.tag == tag)
    return [value.tensor.string_val[0].decode().strip() for value in values]


def senders(folder, tracker="", pid=None):
    """The sender processes that this process, or the one with `pid`, has for a trial."""
    found = []
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.Error):
            line = " ".join(child.cmdline())
            if "_tracking.child" in line and f'{tracker}", "{folder}"' in line:
                found.append(child)
    return found


def has_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
