"""A trial in a bucket against one in a folder, with 50 ms added to each request."""

import collections
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from _figures import Effort, Figure, by_side, ratios
from _sides import IN_BUCKET, PERIOD, TRIALOG, Job, finished, in_turns, milliseconds_a_batch

from trialog._store.locating import folder_at
from trialog_wire.workloads import Trained

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import minio

_DELAY = 0.05
_TURN = 500
_BATCHES_A_MEGABYTE = 15
"""Enough training between two checkpoints for the first to reach the bucket."""
_DAY = 86_400


def measure(effort: Effort, scratch: Path) -> Iterator[Figure]:
    with (
        minio.serving(scratch / "minio") as port,
        minio.Proxy(port, _DELAY) as proxy,
        mock.patch.dict(os.environ),
    ):
        minio.use(proxy.port, scratch / "cache")
        yield from _speed(effort, scratch, proxy)
        yield from _cost(effort, scratch, proxy)
        yield from _stall(effort, scratch)
        yield from _status(effort, scratch, proxy)


def _speed(effort: Effort, scratch: Path, proxy: minio.Proxy) -> Iterator[Figure]:
    job = Job(batches=_TURN * (2 if effort.quick else 11), stamp_every=_TURN)
    pace: dict[str, list[float]] = {TRIALOG: [], IN_BUCKET: []}
    rates = []
    for order in effort.orders(list(pace)):
        proxy.seen.clear()
        runs = in_turns(scratch, order, job)
        for side, run in runs.items():
            pace[side].append(milliseconds_a_batch(run.stamps(), _TURN))
        first, *_, last = (each.time for each in runs[IN_BUCKET].stamps())
        times = [each.time for each in proxy.puts("/events/") if first <= each.time <= last]
        rates.append(max((1 / (b - a) for a, b in itertools.pairwise(times)), default=0))
    yield from by_side("MLP batch", pace, "ms")
    yield Figure("speed against a folder", ratios(pace[TRIALOG], pace[IN_BUCKET]), at_least=0.97)
    yield Figure("log objects a second, at the quickest", rates, at_most=1)


def _cost(effort: Effort, scratch: Path, proxy: minio.Proxy) -> Iterator[Figure]:
    """Count the requests of steady training with no checkpoints, and scale them to a day."""
    proxy.seen.clear()
    job = Job(batches=2 * _TURN if effort.quick else 40_000, save_batches=0)
    first, *_, last = (each.time for each in finished(scratch, IN_BUCKET, job).stamps())
    seen, scale = [it for it in proxy.seen if first <= it.time <= last], _DAY / (last - first)
    kinds = collections.Counter(
        "lists"
        if "list-type" in it.path
        else {"PUT": "puts", "GET": "gets"}.get(it.method, "deletes")
        for it in seen
    )
    for kind in ("puts", "lists", "gets", "deletes"):
        yield Figure(f"{kind} a day", [kinds[kind] * scale])
    yield Figure("batches a day", [job.batches * scale])
    logged = sum(each.size for each in seen if "/events/" in each.path)
    yield Figure("log a day", [logged * scale / 1e6], "MB")


def _stall(effort: Effort, scratch: Path) -> Iterator[Figure]:
    megabytes = 20 if effort.quick else 400
    period = _BATCHES_A_MEGABYTE * megabytes
    job = Job(
        batches=2 * period + PERIOD, stamp_every=1, save_batches=period, ballast_megabytes=megabytes
    )
    first: dict[str, list[float]] = {TRIALOG: [], IN_BUCKET: []}
    later: dict[str, list[float]] = {TRIALOG: [], IN_BUCKET: []}
    for side in effort.turns(list(first)):
        run = finished(scratch, side, job)
        gaps = {a.batches: 1000 * (b.time - a.time) for a, b in itertools.pairwise(run.stamps())}
        usual = statistics.median(gaps.values())
        first[side].append(gaps[period] - usual)
        later[side].append(gaps[2 * period] - usual)
        for folder in (run.folder, scratch / "cache"):
            shutil.rmtree(folder, ignore_errors=True)
    yield from by_side("blocked by the first checkpoint", first, "ms")
    yield from by_side("blocked by a later one", later, "ms")
    both = {side: list(map(sum, zip(first[side], later[side], strict=True))) for side in first}
    yield Figure("blocked, over a folder", ratios(both[IN_BUCKET], both[TRIALOG]), at_most=1.1)


def _status(effort: Effort, scratch: Path, proxy: minio.Proxy) -> Iterator[Figure]:
    """Lengthen a real trial's log by one step for each object, and count what `status` asks."""
    run = finished(scratch, IN_BUCKET, Job(batches=PERIOD))
    url, count = f"s3://{minio.BUCKET}/{run.folder.name}", 209 if effort.quick else 100_009
    minio.use(proxy.upstream, scratch / "cache")
    folder = folder_at(url)
    step = next(it for it in folder.events() if isinstance(getattr(it, "response", 0), Trained))
    writer = folder.writer(folder.lock(), lambda _: None)
    writer.recover()
    for _ in range(count):
        writer.append(step, time.time())
        writer.sync()
        writer.tidy()
    writer.close()
    minio.use(proxy.port, scratch / "cache")
    proxy.seen.clear()
    began = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", "trialog", "status", url], check=True, capture_output=True
    )
    yield Figure(f"requests of status on {count:,} objects", [len(proxy.seen)], at_most=49)
    yield Figure("its time", [time.monotonic() - began], "s")
