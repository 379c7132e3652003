"""What finding a trial's state adds to a save and to a start, and what a checkpoint writes."""

import gc
import logging
import logging.handlers
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from _figures import Effort, Figure

_TRIALS = Path(__file__).parent / "_holders"


def measure(effort: Effort, scratch: Path) -> Iterator[Figure]:
    blocks, objects, megabytes = (4, 50_000, 256) if effort.quick else (100, 5_000_000, 1024)
    yield from _added(effort, scratch, "1,000 modules", {"blocks": blocks}, 50)
    yield from _added(effort, scratch, "5,000,000 objects", {"objects": objects}, 500)
    yield from _written(scratch, megabytes)


def _added(effort: Effort, scratch: Path, name: str, data: dict, most: int) -> Iterator[Figure]:
    times: dict[bool, list[dict[str, float]]] = {True: [], False: []}
    _timed(scratch, data, finds=True)  # This imports all that the rounds need.
    for finds in effort.turns([True, False]):
        times[finds].append(_timed(scratch, data, finds=finds))
    for what in times[True][0]:
        added = [on[what] - off[what] for on, off in zip(*times.values(), strict=True)]
        yield Figure(f"{name}: {what} with finding off", [it[what] for it in times[False]], "ms")
        yield Figure(f"{name}: added to {what}", added, "ms", at_most=most)


def _timed(scratch: Path, data: dict, *, finds: bool) -> dict[str, float]:
    """The milliseconds of each stage, in an engine with no worker around it."""
    import torch
    from _holders.trial import Holder

    from trialog._core.config.parsing import parse
    from trialog._engine.setup import EngineSetup
    from trialog._engine.state import packs
    from trialog._engine.state.snapshot import file_name
    from trialog._engine.trial.driver import TrialDriver
    from trialog._store.packs import PackWriter
    from trialog_wire.events import ENGINE_SCHEME
    from trialog_wire.workloads import Workload

    torch.set_num_threads(1)
    settings, _ = parse(_config(data) | {"state": {"find": finds}})
    spans = {}

    def timing(name: str, call, *arguments):
        gc.collect()
        began = time.perf_counter()
        result = call(*arguments)
        spans[name] = 1000 * (time.perf_counter() - began)
        return result

    def built(batches: int) -> TrialDriver:
        place = torch.device("cpu"), scratch, batches
        setup = EngineSetup("id", settings, settings, *place, engine_scheme=ENGINE_SCHEME)
        return TrialDriver(Holder, setup, False, None)

    driver = built(0)
    timing("a start", driver.start, None)
    for done in range(2):  # The later save reuses its buffers, as all but a worker's first do.
        driver.train(Workload(Workload.Kind.RUN_STEP, 1, 1, done), None, lambda _: False)
        snapshot = timing("a save", driver.snapshot)
    places: dict[int, tuple] = {}
    PackWriter().write(packs.pack(snapshot.groups, places), scratch, None)
    snapshot.write(scratch / file_name(0), places)
    del driver, snapshot
    timing("a restore", built(2).start, scratch)
    return spans


def _written(scratch: Path, megabytes: int) -> Iterator[Figure]:
    """Train adapters beside frozen weights and a constant table, and save twice."""
    import trialog

    notices = logging.handlers.BufferingHandler(100)
    logging.getLogger("trialog").addHandler(notices)
    shutil.copytree(_TRIALS, scratch / "code")
    config = _config({"blocks": 6, "width": 768, "rank": 8, "table_megabytes": megabytes})
    with (
        trialog.sync.open_runtime() as runtime,
        runtime.open_trial(
            scratch / "trial", trialog.Config.from_dict(config, scratch / "code")
        ) as trial,
    ):
        files = []
        for _ in range(2):
            trained = trial.train(1).avg_metrics["trained bytes"]
            files.append(
                {it.stat().st_ino: it.stat().st_size for it in trial.checkpoint().path.iterdir()}
            )
    logging.getLogger("trialog").removeHandler(notices)
    first = sum(files[0].values())
    second = sum(size for inode, size in files[1].items() if inode not in files[0])
    named = sum("trial.table" in each.getMessage() for each in notices.buffer)
    yield Figure(
        "LoRA beside a constant of 1 GB: first checkpoint", [first / 1e6], "MB", at_most=250
    )
    yield Figure("notices that name the constant", [named], at_least=1, at_most=1)
    yield Figure("LoRA: written for the second checkpoint", [second / 1e6], "MB")
    yield Figure("that over trained weights and optimizer state", [second / trained], at_most=3)


def _config(data: dict) -> dict:
    return {"entrypoint": "trial.py:Holder", "searcher": {"max_length": 9}, "data": data}
